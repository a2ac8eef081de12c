//! Reads a preStop hook as far as it plainly sleeps.

use jiff::SignedDuration;

use super::StopDelay;

const SHELLS: [&str; 5] = ["sh", "bash", "ash", "dash", "zsh"];

/// A container's preStop, as its spec gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Hook<'a> {
    /// The native one.
    Sleep(i64),
    Exec(Vec<&'a str>),
    /// An `httpGet` of this path.
    Get(&'a str),
    Other,
}

impl<'a> Hook<'a> {
    /// Each command that it runs, in words.
    pub(super) fn steps(&self) -> Vec<Vec<&'a str>> {
        let Self::Exec(command) = self else { return Vec::new() };
        match command[..] {
            [shell, flags, script, ..] if SHELLS.contains(&file_name(shell)) && runs_a_script(flags) => {
                let commands = script.split([';', '\n']).flat_map(|line| line.split("&&"));
                commands.map(words).filter(|words| !words.is_empty()).collect()
            }
            _ => vec![command.clone()],
        }
    }

    /// A script counts for the sleep that it begins with: what follows may stop the program.
    pub(super) fn delay(&self) -> StopDelay {
        match self {
            Self::Sleep(seconds) => StopDelay::of_sleep(*seconds),
            Self::Exec(command) if matches!(command[..], [only] if file_name(only) == "true") => {
                StopDelay::NONE
            }
            Self::Exec(_) => match self.steps().first().and_then(|step| sleep_of(step)) {
                Some(time) => StopDelay::Known(time),
                None => StopDelay::Unknown,
            },
            Self::Get(_) | Self::Other => StopDelay::Unknown,
        }
    }
}

fn words(command: &str) -> Vec<&str> {
    let command = command.trim();
    command.strip_prefix("exec ").unwrap_or(command).split_whitespace().collect()
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `-c`, alone or with others as in `-ec`.
fn runs_a_script(flags: &str) -> bool {
    let Some(letters) = flags.strip_prefix('-') else { return false };
    letters.contains('c') && letters.chars().all(|letter| letter.is_ascii_lowercase())
}

/// How long the command sleeps, if that is all that it does.
pub(super) fn sleep_of(step: &[&str]) -> Option<SignedDuration> {
    match step {
        [sleep, time] if file_name(sleep) == "sleep" => sleep_time(time),
        _ => None,
    }
}

/// As `sleep` reads its argument.
fn sleep_time(text: &str) -> Option<SignedDuration> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0)];
    let with_unit = units.into_iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, scale)));
    let (number, scale) = with_unit.unwrap_or((text, 1.0));
    let time = number.parse::<f64>().ok().filter(|number| *number >= 0.0)? * scale;
    Some(SignedDuration::try_from_secs_f64(time).unwrap_or(SignedDuration::MAX))
}

#[cfg(test)]
mod tests {
    use super::{StopDelay::Unknown, *};

    #[test]
    fn reads_only_a_command_that_plainly_sleeps() {
        let known = StopDelay::of_sleep;
        for (command, delay) in [
            (&["sleep", "15"][..], known(15)),
            (&["/bin/sleep", "15s"], known(15)),
            (&["sleep", "0.5m"], known(30)),
            (&["sleep", "infinity"], StopDelay::Known(SignedDuration::MAX)),
            (&["sh", "-c", "sleep 20"], known(20)),
            (&["/bin/bash", "-ec", "\n exec /bin/sleep  20\n"], known(20)),
            (&["sh", "-c", "sleep 20 && nginx -s quit"], known(20)),
            (&["sh", "-c", "sleep 5; kill 1; sleep 60"], known(5)),
            (&["/bin/true"], StopDelay::NONE),
            (&["sh", "-c", "true; sleep 20"], Unknown),
            (&["sh", "-c", "nginx -s quit; sleep 20"], Unknown),
            (&["sh", "-c", "sleep 20 &"], Unknown),
            (&["sh", "-c", "sleep $DELAY"], Unknown),
            (&["sh", "-c", "sleep", "20"], Unknown),
            (&["sh", "--rcfile", "sleep 20"], Unknown),
            (&["sleep 20"], Unknown),
            (&["sleep", "-20"], Unknown),
            (&["sleep", "NaN"], Unknown),
            (&["/drain.sh"], Unknown),
            (&[], Unknown),
        ] {
            assert_eq!(Hook::Exec(command.to_vec()).delay(), delay, "{command:?}");
        }
    }
}

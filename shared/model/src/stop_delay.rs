//! How long a pod goes on serving a port once it has been told to stop.
//!
//! An `ip` target is deregistered only after that, so this is all the time that its traffic has to move.

use jiff::SignedDuration;

use crate::{seconds, settings::whole_number};

/// Speaks for a program that delays its own stop.
pub const ANNOTATION: &str = "offramp/stop-delay-seconds";

const SHELLS: [&str; 5] = ["sh", "bash", "ash", "dash", "zsh"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopDelay {
    /// Zero with no preStop.
    Known(SignedDuration),
    /// A preStop that we cannot read.
    Unknown,
}

impl StopDelay {
    pub const NONE: Self = Self::Known(SignedDuration::ZERO);

    /// Of a native `sleep`.
    pub fn of_sleep(seconds: i64) -> Self {
        Self::Known(SignedDuration::from_secs(seconds.max(0)))
    }

    /// Of an `exec` hook. A script counts for the sleep that it begins with: what follows may stop the program.
    pub fn of_command(command: &[&str]) -> Self {
        let words = match command {
            [shell, flags, script, ..] if SHELLS.contains(&program(shell)) && runs_a_script(flags) => {
                let first = script.trim_start().split([';', '\n']).next().unwrap_or_default();
                let first = first.split("&&").next().unwrap_or_default().trim();
                first.strip_prefix("exec ").unwrap_or(first).split_whitespace().collect()
            }
            _ => command.to_vec(),
        };
        match words[..] {
            [sleep, time] if program(sleep) == "sleep" => sleep_time(time).map_or(Self::Unknown, Self::Known),
            [only] if program(only) == "true" && command.len() == 1 => Self::NONE,
            _ => Self::Unknown,
        }
    }

    /// From the least that can be relied on to the most.
    fn rank(self) -> (SignedDuration, bool) {
        match self {
            Self::Known(delay) => (delay, false),
            Self::Unknown => (SignedDuration::ZERO, true),
        }
    }

    fn or_longer(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |it| it.rank())
    }
}

fn program(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `-c`, alone or with others as in `-ec`.
fn runs_a_script(flags: &str) -> bool {
    flags.strip_prefix('-').is_some_and(|it| it.contains('c') && it.chars().all(|c| c.is_ascii_lowercase()))
}

/// As `sleep` reads its argument.
fn sleep_time(text: &str) -> Option<SignedDuration> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0)];
    let with_unit = units.into_iter().find_map(|(unit, scale)| Some((text.strip_suffix(unit)?, scale)));
    let (number, scale) = with_unit.unwrap_or((text, 1.0));
    let time = number.parse::<f64>().ok().filter(|it| *it >= 0.0)? * scale;
    Some(SignedDuration::try_from_secs_f64(time).unwrap_or(SignedDuration::MAX))
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Container {
    pub name: String,
    /// Those that it declares. It may listen on others.
    pub ports: Vec<u16>,
    pub pre_stop: Option<StopDelay>,
    /// A native sidecar, which is stopped only once the other containers have ended.
    pub sidecar: bool,
}

/// One pod's. The default has no delay on any port.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StopDelays {
    containers: Vec<Container>,
    annotated: SignedDuration,
    grace: SignedDuration,
}

impl StopDelays {
    /// `annotation` is the value of [`ANNOTATION`]. One that is no whole number says nothing.
    pub fn new(containers: Vec<Container>, annotation: Option<&str>, grace: SignedDuration) -> Self {
        let annotated = seconds(annotation.and_then(|it| whole_number(it, 0)).unwrap_or(0));
        Self { containers, annotated, grace }
    }

    /// The same on every port.
    pub fn uniform(pre_stop: StopDelay, grace: SignedDuration) -> Self {
        Self::new(
            vec![Container {
                name: String::new(),
                ports: Vec::new(),
                pre_stop: Some(pre_stop),
                sidecar: false,
            }],
            None,
            grace,
        )
    }

    /// Where several containers could be serving the port, it is the least of theirs.
    pub fn on(&self, port: u16) -> StopDelay {
        let least = self.serving(port).map(|it| self.of(it)).min_by_key(|it| it.rank());
        match least.unwrap_or(StopDelay::NONE).or_longer(StopDelay::Known(self.annotated)) {
            StopDelay::Known(delay) => StopDelay::Known(delay.min(self.grace)),
            StopDelay::Unknown => StopDelay::Unknown,
        }
    }

    /// Those that declare the port, or else the main containers that declare none, or else all main containers.
    pub fn serving(&self, port: u16) -> impl Iterator<Item = &Container> {
        let doubt =
            move |it: &Container| (!it.ports.contains(&port)).then_some((it.sidecar, !it.ports.is_empty()));
        let least = self.containers.iter().map(doubt).min();
        self.containers.iter().filter(move |it| Some(doubt(it)) == least)
    }

    fn of(&self, container: &Container) -> StopDelay {
        let outlived = self.containers.iter().filter(|it| container.sidecar && !it.sidecar);
        outlived.chain([container]).filter_map(|it| it.pre_stop).fold(StopDelay::NONE, StopDelay::or_longer)
    }
}

#[cfg(test)]
mod tests {
    use super::{StopDelay::Unknown, *};

    const NONE: StopDelay = StopDelay::NONE;

    fn known(count: i64) -> StopDelay {
        StopDelay::of_sleep(count)
    }

    fn main(ports: &[u16], pre_stop: StopDelay) -> Container {
        Container { name: "it".into(), ports: ports.to_vec(), pre_stop: Some(pre_stop), sidecar: false }
    }

    fn sidecar(ports: &[u16], pre_stop: StopDelay) -> Container {
        Container { sidecar: true, ..main(ports, pre_stop) }
    }

    #[test]
    fn reads_only_a_command_that_plainly_sleeps() {
        for (command, delay) in [
            (&["sleep", "15"][..], known(15)),
            (&["/bin/sleep", "15s"], known(15)),
            (&["sleep", "0.5m"], known(30)),
            (&["sleep", "infinity"], StopDelay::Known(SignedDuration::MAX)),
            (&["sh", "-c", "sleep 20"], known(20)),
            (&["/bin/bash", "-ec", "\n exec /bin/sleep  20\n"], known(20)),
            (&["sh", "-c", "sleep 20 && nginx -s quit"], known(20)),
            (&["sh", "-c", "sleep 5; kill 1; sleep 60"], known(5)),
            (&["/bin/true"], NONE),
            (&["sh", "-c", "true; sleep 20"], Unknown),
            (&["sh", "-c", "nginx -s quit; sleep 20"], Unknown),
            (&["sh", "-c", "sleep 20 &"], Unknown),
            (&["sh", "-c", "sleep $DELAY"], Unknown),
            (&["sh", "-c", "sleep", "20"], Unknown),
            (&["sh", "--rcfile", "sleep 20"], Unknown),
            (&["sleep 20"], Unknown),
            (&["sleep", "-20"], Unknown),
            (&["sleep", "NaN"], Unknown),
            (&["/wait-shutdown"], Unknown),
            (&[], Unknown),
        ] {
            assert_eq!(StopDelay::of_command(command), delay, "{command:?}");
        }
    }

    #[test]
    fn the_delay_is_that_of_the_container_that_serves_the_port() {
        for (containers, delay) in [
            (vec![], NONE),
            (vec![main(&[80], known(15)), main(&[], NONE)], known(15)),
            (vec![main(&[80], NONE), main(&[], known(15))], NONE),
            (vec![main(&[80], NONE), sidecar(&[], known(15))], NONE),
            (vec![main(&[80], Unknown), main(&[], known(15))], Unknown),
            (vec![main(&[], known(15)), main(&[9090], NONE), sidecar(&[], NONE)], known(15)),
            (vec![main(&[], known(15)), main(&[], known(5))], known(5)),
            (vec![main(&[], known(15)), main(&[], Unknown)], Unknown),
            (vec![main(&[81], Unknown), main(&[82], NONE)], NONE),
            (vec![main(&[], known(15)), sidecar(&[80], NONE)], known(15)),
            (vec![main(&[], NONE), sidecar(&[80], known(20))], known(20)),
        ] {
            assert_eq!(
                StopDelays::new(containers.clone(), None, seconds(30)).on(80),
                delay,
                "{containers:?}"
            );
        }
    }

    #[test]
    fn the_annotation_speaks_for_the_program_and_nothing_outlasts_the_grace() {
        for (pre_stop, annotation, delay) in [
            (NONE, Some(" 20 "), known(20)),
            (Unknown, Some("20"), known(20)),
            (known(25), Some("20"), known(25)),
            (NONE, Some("soon"), NONE),
            (Unknown, Some("-1"), Unknown),
            (NONE, Some("600"), known(30)),
            (known(600), None, known(30)),
        ] {
            let delays = StopDelays::new(vec![main(&[], pre_stop)], annotation, seconds(30));
            assert_eq!(delays.on(80), delay, "{pre_stop:?} {annotation:?}");
        }
    }
}

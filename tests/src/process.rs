//! Finding and starting programs.

use std::{
    ffi::OsStr,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::process::Command;

pub fn repository() -> PathBuf {
    // Cargo sets it when it runs a test. The compiled-in path would be stale in a shared target folder.
    let tests = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&tests).join("..")
}

/// One of the workspace's binaries, of the same profile as the running one.
pub fn built(name: &str) -> PathBuf {
    let running = std::env::current_exe().expect("our own path");
    let found =
        running.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built: run this through make"))
}

/// A server that `make tools` installs. A missing one fails the test; it never skips it.
pub fn tool(path: &str) -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/offramp/tools");
    let tool = std::env::var_os("OFFRAMP_TOOLS").map_or_else(default, PathBuf::from).join(path);
    assert!(tool.is_file(), "{} is missing: run `make tools`", tool.display());
    tool
}

/// With these variables and no others, so that it cannot find real credentials. It dies with its handle.
pub fn command(program: impl AsRef<OsStr>, env: &[(String, String)]) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env.iter().cloned()).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// A port for a server that cannot be told to pick its own. It is below the range that the kernel hands out,
/// so nothing takes it before the server does.
pub fn free_port() -> u16 {
    use std::sync::atomic::{AtomicU32, Ordering};
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate = || {
        20_000
            + ((std::process::id().wrapping_mul(499) + NEXT.fetch_add(1, Ordering::Relaxed)) % 12_000) as u16
    };
    std::iter::repeat_with(candidate)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("a free port")
}

/// A field of `/proc/<process>/status` in MiB: `VmRSS` is resident memory, and `VmHWM` its peak. Linux only.
pub fn memory(process: &str, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kibibytes: f64 =
        status.lines().find(|line| line.starts_with(field))?.split_whitespace().nth(1)?.parse().ok()?;
    Some(kibibytes / 1024.0)
}

/// The CPU time that this thread has had, in seconds. Linux only.
pub fn cpu_seconds() -> Option<f64> {
    let counters = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(counters.split_whitespace().next()?.parse::<f64>().ok()? / 1e9)
}

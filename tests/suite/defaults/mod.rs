//! What a user gets who sets nothing: protection, an alarm when there is none, and commands that do no harm.

mod by_hand;
mod errors;
mod gate;
mod hooks;
mod leaks;
mod shown;
mod stack;

use offramp_tests::stack::{Printed, Stack, scheduled};

/// Its standard output and standard error together have each of the `parts`.
#[track_caller]
fn assert_says(printed: &Printed, code: i32, parts: &[&str]) {
    let says = |part: &&str| printed.out.contains(part) || printed.err.contains(part);
    assert!(printed.code == code && parts.iter().all(says), "expected {code} and {parts:?}: {printed:#?}");
}

/// What one scheduled run of a function's binary writes for the metric, whether or not the run fails.
async fn metric(stack: &Stack, function: &'static str, name: &str) -> Option<f64> {
    let earlier = stack.log().len();
    stack.invoke(function, scheduled()).await.ok();
    stack.log()[earlier..].iter().find_map(|line| line[name].as_f64())
}

//! What the functions share: start-up, and the Lambda runtime's loop.

use std::process::ExitCode;

use jiff::Timestamp;
use lambda_runtime::{Diagnostic, LambdaEvent, service_fn};
use offramp_model::settings::{SettingError, Settings};
use serde_json::Value;

use crate::{Error, Offramp, telemetry};

/// Serves invocations with `handle`, which takes the payload and the invocation's deadline. A bad setting,
/// or one that `require` misses, stops the function before its first call.
pub async fn serve(
    require: impl FnOnce(&Settings) -> Result<(), SettingError>,
    handle: impl AsyncFn(&Offramp, Value, Timestamp) -> Result<Value, Error>,
) -> ExitCode {
    telemetry::init();
    match run(require, handle).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!(%error, "cannot run");
            ExitCode::FAILURE
        }
    }
}

async fn run(
    require: impl FnOnce(&Settings) -> Result<(), SettingError>,
    handle: impl AsyncFn(&Offramp, Value, Timestamp) -> Result<Value, Error>,
) -> Result<(), lambda_runtime::Error> {
    let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let settings = Settings::read(variable)?;
    settings.vpc()?;
    require(&settings)?;
    check_host(variable)?;
    let offramp = Offramp::new(settings, &aws_config::load_from_env().await);
    let (offramp, handle) = (&offramp, &handle);

    lambda_runtime::run(service_fn(move |LambdaEvent { payload, context }: LambdaEvent<Value>| async move {
        handle(offramp, payload, deadline(context.deadline, offramp.clock.now())).await.map_err(|error| {
            tracing::error!(%error, request = context.request_id, "the invocation failed");
            Diagnostic { error_type: error.kind().to_owned(), error_message: error.to_string() }
        })
    }))
    .await
}

/// The runtime would panic on a missing or malformed variable.
fn check_host(variable: impl Fn(&str) -> Option<String>) -> Result<(), String> {
    let check = |name: &str, is_valid: fn(&str) -> bool| {
        let fault = match variable(name) {
            Some(value) if is_valid(&value) => return Ok(()),
            Some(value) => format!("cannot be {value:?}"),
            None => "is not set".to_owned(),
        };
        Err(format!("{name} {fault}: run this on Lambda, or under `cargo lambda watch`"))
    };
    check("AWS_LAMBDA_RUNTIME_API", |it| it.parse().is_ok_and(|uri: http::Uri| uri.authority().is_some()))?;
    check("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", |it| it.parse::<i32>().is_ok())?;
    check("AWS_LAMBDA_FUNCTION_NAME", |_| true)?;
    check("AWS_LAMBDA_FUNCTION_VERSION", |_| true)
}

/// Lambda gives a time in milliseconds. `cargo lambda watch` gives the timeout itself.
fn deadline(millis: u64, now: Timestamp) -> Timestamp {
    const LONGEST_TIMEOUT: i64 = 900_000;
    let millis = i64::try_from(millis).unwrap_or(i64::MAX);
    let left = if millis <= LONGEST_TIMEOUT { millis } else { millis - now.as_millisecond() };
    now + jiff::SignedDuration::from_millis(left.min(LONGEST_TIMEOUT))
}

/// When a call that has not answered fails, so that the invocation can say which it was.
pub fn last_answer_time(now: Timestamp, deadline: Timestamp) -> Timestamp {
    deadline - deadline.duration_since(closing_time(now, deadline)) / 2
}

/// When to stop starting new work, so that what is under way ends before the invocation does.
pub fn closing_time(now: Timestamp, deadline: Timestamp) -> Timestamp {
    deadline - (deadline.duration_since(now) / 5).min(offramp_model::seconds(20))
}

//! Every AWS call goes through [`Request`], which pays the rate limiter for each attempt.

use aws_smithy_runtime_api::client::{orchestrator::HttpResponse, result::SdkError};
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use jiff::SignedDuration;
use offramp_model::rate::{Call, Urgency};

use super::{AwsError, Fault, limiter::Limiter};
use crate::{clock::sleep, deadline};

const ATTEMPTS: u32 = 4;
/// Doubles with each attempt, and is jittered.
const FIRST_BACKOFF_MILLIS: i64 = 200;
const MOST_DOUBLINGS: u32 = 4;
/// Their backoffs come to about half a minute.
const PATIENT_ATTEMPTS: u32 = 16;

pub struct Request<'a> {
    action: &'static str,
    attempt: String,
    limit: Option<(&'a Limiter, Call, Urgency)>,
    repeatable: bool,
    attempts_if_throttled: u32,
}

impl<'a> Request<'a> {
    /// `action` is the IAM action, and `attempt` completes "cannot ...".
    pub fn new(action: &'static str, attempt: impl Into<String>) -> Self {
        Self {
            action,
            attempt: attempt.into(),
            limit: None,
            repeatable: true,
            attempts_if_throttled: ATTEMPTS,
        }
    }

    pub fn limited(self, limiter: &'a Limiter, call: Call, urgency: Urgency) -> Self {
        Self { limit: Some((limiter, call, urgency)), ..self }
    }

    /// Not to be sent again if it may have had its effect.
    pub fn at_most_once(self) -> Self {
        Self { repeatable: false, ..self }
    }

    /// Waits out throttling, for a long read on which nothing but a person waits.
    pub fn patient(self) -> Self {
        Self { attempts_if_throttled: PATIENT_ATTEMPTS, ..self }
    }

    pub async fn send<T, E, Sent>(&self, send: impl Fn() -> Sent) -> Result<T, AwsError>
    where
        Sent: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let answer = deadline::bounded(self.send_until_answered(send)).await;
        answer.unwrap_or_else(|| Err(AwsError::out_of_time(self.action, self.attempt.clone())))
    }

    async fn send_until_answered<T, E, Sent>(&self, send: impl Fn() -> Sent) -> Result<T, AwsError>
    where
        Sent: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let mut attempt = 0;
        loop {
            if let Some((limiter, call, urgency)) = self.limit {
                limiter.acquire(call, urgency).await;
            }
            // The SDK's futures are many kilobytes each.
            let error = match Box::pin(send()).await {
                Ok(output) => return Ok(output),
                Err(error) => AwsError::new(self.action, &self.attempt, &error),
            };
            if let (Fault::Throttled, Some((limiter, call, _))) = (error.fault, self.limit) {
                limiter.throttled(call);
            }
            let most_attempts = match error.fault {
                Fault::Throttled => self.attempts_if_throttled,
                Fault::Transient if self.repeatable => ATTEMPTS,
                _ => 1,
            };
            let backoff = FIRST_BACKOFF_MILLIS << attempt.min(MOST_DOUBLINGS);
            attempt += 1;
            if attempt >= most_attempts {
                return Err(error);
            }
            sleep(SignedDuration::from_millis(fastrand::i64(backoff / 2..=backoff))).await;
        }
    }

    /// Follows a listing to its end, and gathers what `items` takes from each page. An empty page can have a
    /// token too. A failed page is retried alone.
    pub async fn pages<T, E, Sent, Item>(
        &self,
        send: impl Fn(Option<String>) -> Sent,
        next: fn(&T) -> Option<&str>,
        items: impl Fn(T) -> Vec<Item>,
    ) -> Result<Vec<Item>, AwsError>
    where
        Sent: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let next = |page: &T| next(page).filter(|token| !token.is_empty()).map(str::to_owned);
        self.pages_by(send, next, items).await
    }

    /// As [`Self::pages`], with any kind of token. One that comes again is an error, or we would never end.
    pub async fn pages_by<Token: Clone + PartialEq, T, E, Sent, Item>(
        &self,
        send: impl Fn(Option<Token>) -> Sent,
        next: impl Fn(&T) -> Option<Token>,
        items: impl Fn(T) -> Vec<Item>,
    ) -> Result<Vec<Item>, AwsError>
    where
        Sent: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let (mut all, mut tokens) = (Vec::new(), Vec::<Token>::new());
        loop {
            let page = self.send(|| send(tokens.last().cloned())).await?;
            let token = next(&page);
            all.extend(items(page));
            match token {
                None => return Ok(all),
                Some(token) if tokens.contains(&token) => {
                    return Err(self.incomplete("AWS gave the same page token twice"));
                }
                Some(token) => tokens.push(token),
            }
        }
    }

    /// As [`Self::pages`], for a query that is too long for one listing.
    pub async fn batches<Batch: Clone, T, E, Sent, Item>(
        &self,
        batches: Vec<Batch>,
        send: impl Fn(Batch, Option<String>) -> Sent,
        next: fn(&T) -> Option<&str>,
        items: impl Fn(T) -> Vec<Item>,
    ) -> Result<Vec<Item>, AwsError>
    where
        Sent: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let mut all = Vec::new();
        for batch in batches {
            all.extend(self.pages(|token| send(batch.clone(), token), next, &items).await?);
        }
        Ok(all)
    }

    pub fn incomplete(&self, message: &str) -> AwsError {
        AwsError::incomplete(self.action, self.attempt.clone(), message)
    }
}

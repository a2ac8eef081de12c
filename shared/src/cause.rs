//! What a library's error comes down to.

use std::error::Error;

use offramp_model::text::clip;

/// An error's innermost cause, which is usually the only informative one.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    clip(&std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string())
}

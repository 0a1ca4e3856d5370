//! The one reader of what is sent to servers and what they answer, whether live, in a log or in a paste.

mod conversation;
pub mod json;
pub mod log;
mod reply;
mod request;
mod shapes;
mod steps;
mod stream;

pub use conversation::Conversation;
pub use reply::{Ending, Reply, Server};
pub use request::{Input, Request};
pub use shapes::{SERVER_KEYS, pieces};
pub use steps::{Logprobs, Name};
pub use stream::{Streams, replies, replies_in_text};

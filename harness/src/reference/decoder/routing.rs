//! What a decoder does about near-ties between experts.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

/// By token of one call: the last expert chosen, and the first rejected.
pub type NearTies = HashMap<usize, [usize; 2]>;

/// In order of the routers' calls.
pub type Noted = Arc<Mutex<VecDeque<NearTies>>>;

#[derive(Clone)]
pub enum Routing {
    Plain,
    /// With the margin below which a choice is noted.
    Noting(f32, Noted),
    /// Its own near-ties would be others, since each reversal moves later routers' inputs.
    Contrary(Noted),
}

//! Gets whole rows from a server's completions endpoint.

use super::server::Server;
use crate::data::api::{Ending, Reply};
use crate::data::{Admission, Outcome, Output, Sampling, Scores};

const SAMPLING_REFUSED: &str =
    "Sampling with settings that the server refuses: those rows ran greedily";

#[derive(Default)]
pub struct Completion {
    pub outputs: Vec<Output>,
    /// The server's own text of exactly these tokens.
    pub text: Option<String>,
}

impl Server {
    fn outputs(&self, reply: &Reply, sampling: Sampling) -> Vec<Output> {
        self.spelling.outputs(reply, self.logprobs_under(sampling))
    }

    /// A refusal does not say which of `steps` has NaN, so this bisects the request's length.
    fn until_nan(&self, prompt: &[u32], steps: usize, sampling: Sampling) -> Outcome<Vec<Output>> {
        let (mut sent, mut refused, mut outputs) = (0, steps, Vec::new());
        while sent + 1 < refused {
            let middle = sent.midpoint(refused);
            match self.request(prompt, middle, sampling) {
                Err(refusal) if refusal.is_nan() => refused = middle,
                reply => (sent, outputs) = (middle, self.outputs(&reply?, sampling)),
            }
        }
        outputs.truncate(sent);
        let scores = Scores::Top(vec![(0, f32::NAN)]);
        outputs.push(Output { scores, token: Some(0), ..Output::default() });
        Ok(outputs)
    }

    fn complete_greedily(&self, row: &Admission) -> Outcome<Completion> {
        let mut completion =
            self.complete(&Admission { sampling: Sampling::GREEDY, ..row.clone() })?;
        completion.outputs.iter_mut().for_each(|output| output.sampling = Some(Sampling::GREEDY));
        self.leave_unchecked(SAMPLING_REFUSED);
        Ok(completion)
    }

    pub fn complete(&self, row: &Admission) -> Outcome<Completion> {
        let (mut outputs, mut text) = (Vec::new(), String::new());
        let mut context = row.prompt.clone();
        loop {
            let wanted = row.steps - outputs.len();
            let seed = row.sampling.seed.wrapping_add(outputs.len() as u64);
            let sampling = Sampling { seed, ..row.sampling };
            let mut body = self.dialect.request(&self.model, &context, wanted, sampling);
            if let Some(uses_cache) = body.get_mut("cache_prompt") {
                *uses_cache = row.serving.prompt_cache.into();
            }
            let reply = match self.send(self.dialect.path(), body) {
                Err(refusal) if refusal.is_nan() => {
                    outputs.extend(self.until_nan(&context, wanted, sampling)?);
                    return Ok(Completion { outputs, text: None });
                }
                Err(refusal) if refusal.is_of_request() && !sampling.is_greedy() => {
                    return self.complete_greedily(row);
                }
                reply => reply?,
            };
            text += &reply.text;
            let mut named = self.outputs(&reply, sampling);
            named.truncate(wanted);
            let count = named.len();
            context.extend(named.iter().filter_map(|output| output.token));
            outputs.extend(named);
            if count < wanted && reply.has_more_than(count, wanted) {
                // Only the reference can tell which tokens made the text, so it may use all the
                // steps. A server that stopped spent one on the end-of-text token.
                let steps = (row.steps - usize::from(reply.stopped())).max(outputs.len() + 1);
                outputs
                    .resize(steps, Output { token: Some(0), text_only: true, ..Output::default() });
                return Ok(Completion { outputs, text: Some(text) });
            }
            let at_end_of_text = context.last().filter(|_| count > 0).is_some_and(|&id| {
                reply.ending == Ending::EndOfText || reply.stopped() && self.spelling.is_special(id)
            });
            // End-of-text does not stop a row, so a server that stops there is asked to go on.
            if !at_end_of_text || outputs.len() == row.steps {
                let is_whole = outputs.len() == count && count == reply.made(wanted);
                return Ok(Completion { outputs, text: is_whole.then_some(text) });
            }
        }
    }
}

//! Gets whole rows from a server's completions endpoint.

use super::client::Refusal;
use super::server::Server;
use crate::data::api::{Ending, Reply};
use crate::data::{Admission, Call, Outcome, Output, Picks, Sampling, Scores};

const SAMPLING_REFUSED: &str =
    "Sampling with settings that the server refuses: those rows ran greedily";
const INVALID_TEXT: &str = "What follows bytes that are no UTF-8: the server refuses to send them";
const FORCED_AS_PROMPT: &str =
    "Decoding a fixed text: the server scores it as a prompt, so only free rows decode";

#[derive(Default)]
pub struct Completion {
    pub outputs: Vec<Output>,
    /// The server's own text of exactly these tokens.
    pub text: Option<String>,
    pub call: Call,
    /// The prompt that the server made, where it was sent messages.
    pub prompt: Option<Vec<u32>>,
}

impl Server {
    fn outputs(&self, reply: &Reply, sampling: Sampling) -> Vec<Output> {
        self.spelling.outputs(reply, self.logprobs_under(sampling))
    }

    /// The row as far as the server will send it, where it refuses to send `steps` for what they
    /// hold. It does not say at which step, so this bisects the request's length.
    pub fn salvage(
        &self,
        mut refusal: Refusal,
        steps: usize,
        request: impl Fn(usize) -> Result<Vec<Output>, Refusal>,
    ) -> Outcome<Completion> {
        let (mut sent, mut refused, mut completion) = (0, steps, Completion::default());
        while refusal.is_of_output() && sent + 1 < refused {
            let middle = sent.midpoint(refused);
            match request(middle) {
                Ok(outputs) => (sent, completion.outputs) = (middle, outputs),
                Err(again) => (refused, refusal) = (middle, again),
            }
        }
        if !refusal.is_of_output() {
            return Err(refusal.failure);
        }
        completion.outputs.truncate(sent);
        if refusal.is_nan() {
            let scores = Scores::Top(vec![(0, f32::NAN)]);
            completion.outputs.push(Output { scores, token: Some(0), ..Output::default() });
        } else {
            self.leave_unchecked(INVALID_TEXT);
            (completion.call.was_cut, completion.call.was_withheld) = (true, true);
        }
        Ok(completion)
    }

    /// Runs a row whose sampling the server refuses.
    pub fn greedily(
        &self,
        row: &Admission,
        run: impl Fn(&Admission) -> Outcome<Completion>,
    ) -> Outcome<Completion> {
        let mut completion = run(&Admission { sampling: Sampling::GREEDY, ..row.clone() })?;
        completion.outputs.iter_mut().for_each(|output| output.sampling = Some(Sampling::GREEDY));
        self.leave_unchecked(SAMPLING_REFUSED);
        Ok(completion)
    }

    /// A forced row, as the end of a prompt that the server scores.
    pub fn score(&self, row: &Admission) -> Outcome<Completion> {
        let request = |steps: usize| {
            let whole = [&row.prompt[..], &row.forced_tokens[..steps]].concat();
            let reply =
                self.send(self.dialect.path(), self.dialect.scoring(&self.model, &whole))?;
            let scored = reply.of_prompt(&whole, row.prompt.len()).unwrap_or_default();
            Ok::<_, Refusal>(self.outputs(&scored, Sampling::GREEDY))
        };
        let mut outputs = request(row.steps)
            .or_else(|refusal| self.salvage(refusal, row.steps, request).map(|it| it.outputs))?;
        for output in &mut outputs {
            if let Scores::Top(top) = &output.scores {
                output.token = top.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|best| best.0);
            }
        }
        self.leave_unchecked(FORCED_AS_PROMPT);
        Ok(Completion {
            outputs,
            call: Call { picks: Picks::Unknown, ..Call::default() },
            ..Completion::default()
        })
    }

    pub fn complete(&self, row: &Admission) -> Outcome<Completion> {
        let (mut outputs, mut text) = (Vec::new(), String::new());
        let mut context = row.prompt.clone();
        loop {
            let wanted = row.steps - outputs.len();
            let seed = row.sampling.seed.wrapping_add(outputs.len() as u64);
            let sampling = Sampling { seed, ..row.sampling };
            let request = |steps| {
                let mut body = self.dialect.request(&self.model, &context, steps, sampling);
                if let Some(uses_cache) = body.get_mut("cache_prompt") {
                    *uses_cache = row.serving.prompt_cache.into();
                }
                self.send(self.dialect.path(), body)
            };
            let reply = match request(wanted) {
                Err(refusal) if refusal.is_of_output() => {
                    let shorter = |steps| Ok(self.outputs(&request(steps)?, sampling));
                    let rest = self.salvage(refusal, wanted, shorter)?;
                    outputs.extend(rest.outputs);
                    return Ok(Completion { outputs, ..rest });
                }
                Err(refusal) if refusal.is_of_request() && !sampling.is_greedy() => {
                    return self.greedily(row, |row| self.complete(row));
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
                return Ok(Completion { outputs, text: Some(text), ..Completion::default() });
            }
            let at_end_of_text = context.last().filter(|_| count > 0).is_some_and(|&id| {
                reply.ending == Ending::EndOfText || reply.stopped() && self.spelling.is_special(id)
            });
            // End-of-text does not stop a row, so a server that stops there is asked to go on.
            if !at_end_of_text || outputs.len() == row.steps {
                let is_whole = outputs.len() == count && count == reply.made(wanted);
                // A server that has no tokenizer gives no text.
                let text = Some(text).filter(|text| is_whole && !text.is_empty());
                return Ok(Completion { outputs, text, ..Completion::default() });
            }
        }
    }
}

//! Gets rows from a server's chat endpoint, by sending messages as a client does.

use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::client::Refusal;
use super::completion::Completion;
use super::dialect::CHAT_PATH;
use super::prompt::Renderings;
use super::server::Server;
use crate::data::api::{Conversation, Reply, json as lenient};
use crate::data::{Admission, Call, Chat, ChatPrompt, Outcome, Output, Picks, Sampling, Scores};
use crate::model::Tokenizer;

const TOOLS_REFUSED: &str = "Tools: the server refuses them";
const STREAM_REFUSED: &str = "Streaming: the server refuses it";

/// A request that the server took, and its reply.
struct Exchange {
    conversation: Conversation,
    body: Value,
    reply: Reply,
}

impl Server {
    pub fn converse(
        &self,
        row: &Admission,
        chat: &Chat,
        tokenizer: &Tokenizer,
        end_of_text: &[u32],
    ) -> Outcome<Completion> {
        let exchange = match self.exchange(row, chat) {
            Err(refusal) if refusal.is_of_output() => {
                let shorter = |steps| {
                    let reply = self.exchange(&Admission { steps, ..row.clone() }, chat)?.reply;
                    Ok(self.spelling.outputs(&reply, self.logprobs_under(row.sampling)))
                };
                return self.salvage(refusal, row.steps, shorter);
            }
            Err(refusal) if refusal.is_of_request() && !row.sampling.is_greedy() => {
                return self.greedily(row, |row| self.converse(row, chat, tokenizer, end_of_text));
            }
            exchange => exchange?,
        };
        let Exchange { body, reply, .. } = &exchange;
        let (prompt, compared, is_known) = self.prompt_of(&exchange, tokenizer)?;
        // Servers hold a call of a tool to a grammar, and only llama.cpp takes its logprobs before that.
        let is_masked =
            reply.calls_tools || self.dialect.is_llama_cpp() && body["tool_choice"] == "auto";
        let has_logprobs = is_known && (!is_masked || self.dialect.is_llama_cpp());
        let under = self.logprobs_under(row.sampling).filter(|_| has_logprobs);
        let mut outputs = self.spelling.outputs(reply, under);
        outputs.truncate(row.steps);

        let named = outputs.len();
        let last = outputs.last().and_then(|output| output.token);
        let is_whole = !reply.has_more_than(named, row.steps);
        let mut call = Call {
            picks: if is_known && !is_masked { Picks::Modelled } else { Picks::Unknown },
            // A server may know of a token that ends a turn, where the model's config does not.
            was_cut: reply.may_end_at(&chat.stop)
                || reply.stopped()
                    && is_whole
                    && last.is_some_and(|id| {
                        !end_of_text.contains(&id) && self.spelling.is_special(id)
                    }),
            chat: Some(compared),
            ..Call::default()
        };
        let mut text = Some(reply.text.clone()).filter(|_| !reply.is_parsed());
        call.stop_strings.extend(chat.stop.iter().filter(|_| text.is_some()).cloned());
        if is_whole {
            call.stop_tokens = end_of_text.to_vec();
        } else if text.is_some()
            && call.picks == Picks::Modelled
            && named < row.steps
            && !reply.readable_text(call.was_cut).is_empty()
        {
            text = Some(reply.readable_text(call.was_cut).to_owned());
            let made = reply
                .made(row.steps)
                .saturating_sub(reply.stopped().into())
                .clamp(named + 1, row.steps);
            outputs.resize(made, Output { token: Some(0), text_only: true, ..Output::default() });
        } else {
            (text, call.was_cut) = (None, true);
        }
        call.was_cut |= call.picks == Picks::Unknown && reply.stopped();
        if outputs.is_empty() && call.was_cut {
            call.picks = Picks::Unknown;
            outputs.push(Output { token: Some(0), scores: Scores::Absent, ..Output::default() });
        } else if text.is_some() && row.sampling.is_greedy() && call.picks == Picks::Modelled {
            call.streamed_text =
                self.streamed_text(body)?.filter(|streamed| *streamed != reply.text);
        }
        Ok(Completion { outputs, text, call, prompt: Some(prompt) })
    }

    /// Without a parser of calls, vLLM takes tools only if none is to be called.
    fn exchange(&self, row: &Admission, chat: &Chat) -> Result<Exchange, Refusal> {
        let send = |conversation: &Conversation, choice: &str| {
            let mut body = self.dialect.chat(&self.model, conversation, row.steps, row.sampling);
            if !chat.stop.is_empty() {
                body["stop"] = json!(chat.stop);
            }
            if !conversation.tools.is_empty() {
                (body["tools"], body["tool_choice"]) = (json!(conversation.tools), json!(choice));
            }
            let reply = self.send(CHAT_PATH, body.clone())?;
            Ok(Exchange { conversation: conversation.clone(), body, reply })
        };
        let first: Result<_, Refusal> = send(&chat.conversation, "auto");
        let is_refused =
            |it: &Refusal| it.is_of_request() || it.status == Some(500) && !it.is_of_output();
        if chat.conversation.tools.is_empty() || !first.as_ref().is_err_and(is_refused) {
            return first;
        }
        send(&chat.conversation, "none").or_else(|_| {
            send(&chat.conversation.last_question(), "")
                .inspect(|_| self.leave_unchecked(TOOLS_REFUSED))
        })
    }

    /// The prompt that the server used, how it compares, and whether it is that prompt at all.
    fn prompt_of(
        &self,
        Exchange { conversation, body, reply }: &Exchange,
        tokenizer: &Tokenizer,
    ) -> Outcome<(Vec<u32>, ChatPrompt, bool)> {
        // Some servers leave out the tools that cannot be called.
        let without_tools = Conversation { tools: Vec::new(), ..conversation.clone() };
        let conversations = [conversation, &without_tools];
        let conversations = &conversations[..1 + usize::from(body["tool_choice"] == "none")];
        let today = jiff::Timestamp::now().to_zoned(TimeZone::UTC).date();
        let own = Renderings::new(tokenizer, conversations, Some(today))?;
        let count = reply.prompt_count.filter(|&count| count > 0);
        let shown = reply.prompt_ids.clone().map(|ids| (ids, reply.prompt_text.clone()));
        let asked = || {
            self.ask_for_prompt(body)
                .filter(|(ids, _)| count.is_none_or(|count| count == ids.len()))
        };
        let is_known = |(ids, _): &(Vec<u32>, _)| {
            ids.iter().all(|&id| tokenizer.inner().id_to_token(id).is_some())
        };
        if let Some((ids, text)) = shown.or_else(asked).filter(is_known) {
            let compared = own.against_ids(&ids, text.as_deref());
            return Ok((ids, compared, true));
        }
        let count_of_text = || {
            let mut body = self.dialect.request(&self.model, &[], 1, Sampling::GREEDY);
            body["prompt"] = own.usual_text().into();
            self.send(self.dialect.path(), body).ok()?.prompt_count
        };
        let (ids, compared) = own.against_count(count, count_of_text);
        let is_known = compared == ChatPrompt::Unseen;
        Ok((ids, compared, is_known))
    }

    /// From the endpoints with which llama.cpp and vLLM show their work.
    fn ask_for_prompt(&self, body: &Value) -> Option<(Vec<u32>, Option<String>)> {
        let ask = |path, body: &Value| self.client.call(path, Some(body), self.seconds(0)).ok();
        let text = self.dialect.is_llama_cpp().then(|| ask("/apply-template", body)).flatten();
        let text = text.and_then(|it| it["prompt"].as_str().map(str::to_owned));
        let wanted = match &text {
            Some(text) => json!({"content": text, "add_special": true}),
            None => {
                json!({"model": self.model, "messages": body["messages"], "tools": body["tools"]})
            }
        };
        Some((lenient::ids(&ask("/tokenize", &wanted)?["tokens"])?, text))
    }

    /// Asks for nothing that a client would not.
    fn streamed_text(&self, body: &Value) -> Outcome<Option<String>> {
        let mut body = body.clone();
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|key, _| {
                !key.contains("logprobs") && !key.starts_with("return_") && key != "n_probs"
            });
        }
        body["stream"] = true.into();
        match self.send(CHAT_PATH, body) {
            Err(refusal) if refusal.is_of_request() => {
                self.leave_unchecked(STREAM_REFUSED);
                Ok(None)
            }
            reply => Ok(Some(reply?).filter(|it| !it.is_parsed()).map(|it| it.text)),
        }
    }
}

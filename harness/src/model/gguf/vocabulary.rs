//! A GGUF file's tokenizer. The file holds the vocabulary, and only a name for how text is split.

use std::path::Path;

use candle_core::quantized::gguf_file::{Content, Value as Stored};
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use serde_json::json;
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use crate::model::chat::Template;
use crate::model::tokenizer::Tokenizer;
use crate::support::Result;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
/// Converters rewrite a few of a vocabulary's tokens, such as those made of spaces.
const LEAST_SHARED_TOKENS: f64 = 0.99;

/// How llama.cpp treats text under one value of `tokenizer.ggml.pre`.
#[derive(Default)]
struct Rules {
    /// Each splits the pieces that the one before it left.
    patterns: Vec<String>,
    /// A piece that is a token skips the merges, and a BOS is added unless the file says otherwise.
    whole_words_and_bos: bool,
}

impl Rules {
    /// Only the names that a test holds to llama.cpp's own tokens.
    fn named(name: &str) -> Option<Self> {
        let words = |word: &str, digits: &str, after_marks: &str| {
            let rest =
                format!(r" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
            vec![format!(r"{word}|\p{{N}}{digits}|{rest}")]
        };
        let plain = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{L}\p{N}]?\p{L}+";
        // llama.cpp tells cases apart only in ASCII.
        let (upper, lower) = (r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]");
        let lead = r"[^\r\n\p{L}\p{N}]?";
        let cased = format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*");
        let (patterns, whole_words_and_bos) = match name {
            "gpt-2" | "olmo" => (vec![GPT2.into()], false),
            "smollm" | "refact" | "starcoder" => (vec![r"\p{N}".into(), GPT2.into()], false),
            "qwen2" | "deepseek-r1-qwen" => (words(plain, "", ""), false),
            "smaug-bpe" | "dbrx" => (words(plain, "{1,3}", ""), false),
            "llama-bpe" | "llama3" | "falcon3" => (words(plain, "{1,3}", ""), true),
            "tekken" => (words(&cased, "", "/"), true),
            _ => return None,
        };
        Some(Self { patterns, whole_words_and_bos })
    }

    /// None unless the vocabulary is byte-level BPE.
    fn build(self, content: &mut Content) -> Option<tokenizers::Tokenizer> {
        let (metadata, on) = (&mut content.metadata, Stored::Bool(self.whole_words_and_bos));
        metadata.entry(key("add_bos_token")).or_insert(on.clone());
        metadata.insert(key("ignore_merges"), on);
        // Under this name candle neither normalises text nor adds a space to it.
        metadata.insert(key("pre"), Stored::String("llama3".into()));
        let mut tokenizer = tokenizers::Tokenizer::from_gguf(content).ok()?;
        let split = |it| Split::new(SplitPattern::Regex(it), Isolated, false).ok().map(Into::into);
        let mut steps: Vec<_> = self.patterns.into_iter().map(split).collect::<Option<_>>()?;
        steps.push(ByteLevel::new(false, false, false).into());
        tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
        Some(tokenizer)
    }
}

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

/// The `tokenizer.json` beside the file if it has the file's vocabulary, or else the file's own.
pub fn tokenizer(mut content: Content, path: &Path) -> Result<Option<Tokenizer>> {
    let text = |key: &str| content.metadata.get(key)?.to_string().ok();
    let tokens = content.metadata.get(&key("tokens")).and_then(|it| it.to_vec().ok());
    let token = |id: u32| tokens?.get(id as usize)?.to_string().ok();
    let special = |name: &str| {
        let id = content.metadata.get(&key(&format!("{name}_token_id")))?.to_u32().ok()?;
        Some((format!("{name}_token"), json!(token(id)?)))
    };
    let template = text("tokenizer.chat_template")
        .map(|it| Template::new(it, ["bos", "eos"].into_iter().filter_map(special).collect()));

    // One folder often holds the files of several models.
    let fits = |beside: &Tokenizer| {
        let own = beside.inner().get_vocab(false);
        let shared = own.iter().filter(|&(name, &id)| token(id) == Some(name)).count();
        tokens.is_none() || shared as f64 >= LEAST_SHARED_TOKENS * own.len() as f64
    };
    if let Some(beside) = Tokenizer::read(&path.with_file_name(""))?.filter(fits) {
        return Ok(Some(beside.with_template(template)));
    }
    let name = text(&key("pre")).map_or("default".into(), String::clone);
    let rules = Rules::named(&name);
    let unknown_splitting = rules.is_none().then_some(name);
    let inner = rules.unwrap_or_default().build(&mut content);
    Ok(inner.map(|inner| Tokenizer::new(inner, template, unknown_splitting)))
}

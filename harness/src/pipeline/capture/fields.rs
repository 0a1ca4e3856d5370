//! Finds a capture's tensors by name, in dicts nested to any depth.

use crate::support::{Error, Result, container::Node, container::Tensor};

pub const MAX_ROWS: usize = 1 << 16;
/// The most tokens in all prompts together, and in all outputs.
pub const MAX_TOKENS: usize = 1 << 24;
const NAMES_SHOWN: usize = 12;

pub type Grid = Vec<Vec<i64>>;

#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    depth: usize,
}

pub struct Fields<'a> {
    fields: Vec<Field<'a>>,
}

impl<'a> Fields<'a> {
    /// An unnamed tensor is read as logits if it holds floats, and otherwise as whole sequences.
    pub fn new(root: &'a Node) -> Self {
        let mut fields = Vec::new();
        let mut pending = vec![Field { name: "", node: root, depth: 0 }];
        while let Some(field) = pending.pop() {
            match field.node {
                Node::Dict(entries) => {
                    pending.extend(entries.iter().rev().map(|(name, node)| Field {
                        name,
                        node,
                        depth: field.depth + 1,
                    }))
                }
                Node::Other => {}
                node if field.depth == 0 => {
                    let name = if holds_floats(node) { "logits" } else { "sequences" };
                    fields.push(Field { name, ..field });
                }
                _ => fields.push(field),
            }
        }
        Self { fields }
    }

    /// The outermost field with the first of `names` that is present.
    pub fn find(&self, names: &[&str]) -> Result<Option<Field<'a>>> {
        for name in names {
            let mut found: Vec<_> =
                self.fields.iter().filter(|field| field.name.eq_ignore_ascii_case(name)).collect();
            found.sort_by_key(|field| field.depth);
            match found[..] {
                [] => {}
                [first, second, ..] if first.depth == second.depth => {
                    return Err(Error::input(
                        format!("it holds `{name}` twice"),
                        "save each run in a file of its own",
                    ));
                }
                [first, ..] => return Ok(Some(*first)),
            }
        }
        Ok(None)
    }

    /// The names of the fields that hold any values.
    pub fn filled(&self) -> impl Iterator<Item = &'a str> {
        fn is_filled(node: &Node) -> bool {
            match node {
                Node::Tensor(tensor) => !tensor.shape().contains(&0),
                Node::List(items) => items.iter().any(is_filled),
                Node::Dict(entries) => entries.iter().any(|(_, node)| is_filled(node)),
                Node::Int(_) | Node::Float(_) | Node::Other => false,
            }
        }
        self.fields.iter().filter(|field| is_filled(field.node)).map(|field| field.name)
    }

    /// A field that could be logits under a name that we do not know.
    pub fn like_logits(&self, vocabulary: usize) -> Option<&'a str> {
        let is_wide = |tensor: &Tensor| {
            tensor.element.is_float() && tensor.shape().last().is_some_and(|&len| len >= vocabulary)
        };
        let is_like = |field: &&Field| {
            !matches!(field.name, "hidden_states" | "attentions" | "past_key_values")
                && first_tensor(field.node).is_some_and(|t| t.shape().len() > 1 && is_wide(t))
        };
        self.fields.iter().find(is_like).map(|field| field.name)
    }

    pub fn missing(&self, what: &str, remedy: &str) -> Error {
        let mut names: Vec<_> = self
            .fields
            .iter()
            .take(NAMES_SHOWN)
            .map(|field| format!("`{:.40}`", field.name))
            .collect();
        if self.fields.len() > NAMES_SHOWN {
            names.push("more".to_owned());
        }
        let holds = if names.is_empty() { "no tensors".to_owned() } else { names.join(", ") };
        Error::input(format!("it has no {what}; it holds {holds}"), remedy)
    }
}

impl Field<'_> {
    /// Rows of integers, from a matrix, a vector, or lists of either or of numbers.
    pub fn grid(&self) -> Result<Grid> {
        let mut grid = GridBuilder::default();
        let named = |e: Error| e.within(format_args!("`{}`", self.name));
        grid.add(self.node).map_err(named)?;
        if grid.tokens == 0 {
            return Err(named(Error::input("it is empty", "capture at least one row and step")));
        }
        Ok(grid.rows)
    }
}

#[derive(Default)]
struct GridBuilder {
    rows: Grid,
    tokens: usize,
}

impl GridBuilder {
    fn add(&mut self, node: &Node) -> Result<()> {
        let not_ids =
            || Error::input("it is not rows of integers", "save it as int64 [batch, length]");
        match node {
            Node::Tensor(tensor) => match *tensor.shape() {
                [_] => self.add_vector(tensor),
                [rows, _] => (0..rows).try_for_each(|row| self.add_vector(&tensor.select(0, row))),
                [_, _, 1] => self.add(&tensor.select(2, 0).into()),
                ref shape => Err(not_ids().within(format_args!("with shape {shape:?}"))),
            },
            Node::List(items) if matches!(items.first(), Some(Node::Int(_))) => {
                self.count(items.len())?;
                let id =
                    |item: &Node| if let Node::Int(id) = item { Ok(*id) } else { Err(not_ids()) };
                self.rows.push(items.iter().map(id).collect::<Result<_>>()?);
                Ok(())
            }
            Node::List(items) => items.iter().try_for_each(|item| self.add(item)),
            _ => Err(not_ids()),
        }
    }

    fn add_vector(&mut self, vector: &Tensor) -> Result<()> {
        self.count(vector.shape()[0])?;
        self.rows.push(vector.integers()?);
        Ok(())
    }

    fn count(&mut self, tokens: usize) -> Result<()> {
        self.tokens = self.tokens.saturating_add(tokens);
        check_size(self.rows.len() + 1, self.tokens)
    }
}

pub fn check_size(rows: usize, tokens: usize) -> Result<()> {
    if rows > MAX_ROWS || tokens > MAX_TOKENS {
        return Err(Error::input(
            format!("it is past the limit of {MAX_ROWS} rows and {MAX_TOKENS} tokens"),
            "split the capture",
        ));
    }
    Ok(())
}

fn first_tensor(node: &Node) -> Option<&Tensor> {
    match node {
        Node::Tensor(tensor) => Some(tensor),
        Node::List(items) => first_tensor(items.first()?),
        _ => None,
    }
}

fn holds_floats(node: &Node) -> bool {
    first_tensor(node).is_some_and(|tensor| tensor.element.is_float())
}

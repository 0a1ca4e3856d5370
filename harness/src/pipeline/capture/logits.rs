//! A capture's logits, by row and step, in whichever order they were stored.

use std::collections::HashSet;

use super::fields::{Field, MAX_TOKENS, check_size};
use super::{Axes, Vocabulary, another_vocabulary};
use crate::data::{ScoreSource, Scores};
use crate::support::{
    Error, Result, container::Element, container::Node, container::Tensor, interrupt,
};

/// The longest first axis.
const MAX_MATRICES: usize = 1 << 20;
/// How many of a step's best values are kept when the rest cannot be trusted.
const BEST_KEPT: usize = 1024;

pub struct Logits {
    pub name: String,
    pub axes: Axes,
    /// Leading positions that belong to the prompt.
    pub skipped: usize,
    /// One for each index of the first axis.
    matrices: Vec<Tensor>,
    vocabulary: usize,
}

impl Logits {
    pub fn new(field: Field, vocabulary: &Vocabulary) -> Result<Self> {
        let named = |e: Error| e.within(format_args!("`{}`", field.name));
        let matrices = matrices(field.node).map_err(named)?;
        let width = matrices[0].shape()[1];
        if width < vocabulary.size {
            if [matrices.len(), matrices[0].shape()[0]].iter().any(|&len| len >= vocabulary.size) {
                let cause = "the vocabulary is not its last axis";
                return Err(named(Error::input(cause, "save it as [batch, step, vocabulary]")));
            }
            let evidence = format!("`{}` has {width} values a step", field.name);
            return Err(another_vocabulary(evidence, vocabulary));
        }
        let matrices = Tensor::row_major(matrices).map_err(named)?;
        let name = field.name.to_owned();
        Ok(Self { name, axes: Axes::Bsv, skipped: 0, matrices, vocabulary: vocabulary.size })
    }

    pub fn element(&self) -> Element {
        self.matrices[0].element
    }

    pub fn width(&self) -> usize {
        self.matrices[0].shape()[1]
    }

    /// The shape in the file's own order of axes.
    pub fn shape(&self) -> [usize; 3] {
        [self.matrices.len(), self.matrices[0].shape()[0], self.width()]
    }

    /// Whether the logits have `rows` rows when read in this order.
    pub fn fits(&self, axes: Axes, rows: usize) -> bool {
        match axes {
            Axes::Bsv => self.matrices.len() == rows,
            Axes::Sbv => self.matrices.iter().all(|matrix| matrix.shape()[0] == rows),
        }
    }

    pub fn steps(&self, row: usize) -> usize {
        let stored = match self.axes {
            Axes::Bsv => self.matrices[row].shape()[0],
            Axes::Sbv => self.matrices.len(),
        };
        stored - self.skipped
    }

    /// Includes the columns past the model's vocabulary.
    pub fn read_padded(&self, row: usize, step: usize) -> Result<Vec<f32>> {
        let (outer, inner) = match self.axes {
            Axes::Bsv => (row, step + self.skipped),
            Axes::Sbv => (step + self.skipped, row),
        };
        let vector = self.matrices[outer].select(0, inner);
        vector.floats().map_err(|e: Error| e.within(format_args!("`{}`", self.name)))
    }

    pub fn read(&self, row: usize, step: usize) -> Result<Vec<f32>> {
        interrupt::check()?;
        let mut values = self.read_padded(row, step)?;
        values.truncate(self.vocabulary);
        Ok(values)
    }
}

/// At least one matrix of floats, none empty and all equally wide.
fn matrices(node: &Node) -> Result<Vec<Tensor>> {
    let unusable = |cause: &str| Error::input(cause, "save floats as [batch, step, vocabulary]");
    let matrix = |tensor: &Tensor| match *tensor.shape() {
        [_, _] => Ok(tensor.clone()),
        [_, 1, _] => Ok(tensor.select(1, 0)),
        [1, _, _] => Ok(tensor.select(0, 0)),
        ref shape => Err(unusable(&format!("it has shape {shape:?}"))),
    };
    let matrices = match node {
        Node::Tensor(tensor) => match *tensor.shape() {
            [count, _, _] | [count, _, _, _] if count > MAX_MATRICES => {
                return Err(unusable(&format!(
                    "its first axis is past the limit of {MAX_MATRICES}"
                )));
            }
            [count, _, _] | [count, _, _, _] => {
                (0..count).map(|index| matrix(&tensor.select(0, index))).collect::<Result<_>>()?
            }
            _ => vec![matrix(tensor)?],
        },
        Node::List(items) => {
            let item = |item: &Node| match item {
                Node::Tensor(tensor) => matrix(tensor),
                _ => Err(unusable("it is a list of something other than tensors")),
            };
            items.iter().map(item).collect::<Result<_>>()?
        }
        _ => return Err(unusable("it is not a tensor")),
    };
    if matrices.is_empty() || matrices.iter().any(|matrix| matrix.shape().contains(&0)) {
        return Err(unusable("it is empty"));
    }
    if matrices.iter().any(|matrix| !matrix.element.is_float()) {
        return Err(unusable("it does not hold floats"));
    }
    if matrices.iter().any(|matrix| matrix.shape()[1] != matrices[0].shape()[1]) {
        return Err(unusable("its tensors differ in width"));
    }
    check_size(0, matrices.iter().map(|matrix| matrix.shape()[0].min(MAX_TOKENS + 1)).sum())?;
    Ok(matrices)
}

/// Samplers rule a token out with minus infinity, or with the lowest number of their dtype.
pub fn is_masked(logit: f32) -> bool {
    logit <= -6e4
}

/// The best values, and any that is not a number.
pub fn best(mut scores: Vec<(u32, f32)>) -> Scores {
    let by_rank = |a: &(u32, f32), b: &(u32, f32)| {
        b.1.is_nan().cmp(&a.1.is_nan()).then(b.1.total_cmp(&a.1)).then(a.0.cmp(&b.0))
    };
    if scores.len() > BEST_KEPT {
        scores.select_nth_unstable_by(BEST_KEPT, by_rank);
        scores.truncate(BEST_KEPT);
    }
    scores.sort_unstable_by(by_rank);
    Scores::Top(scores)
}

pub struct Source {
    pub logits: Option<Logits>,
    pub end_of_text: Vec<u32>,
    /// The rows and steps at which the sampler was not allowed to end the text.
    pub end_suppressed: HashSet<(usize, usize)>,
}

impl ScoreSource for Source {
    fn read(&self, row: usize, step: usize) -> Result<Scores> {
        let Some(logits) = &self.logits else { return Ok(Scores::Absent) };
        let values = logits.read(row, step)?;
        if !self.end_suppressed.contains(&(row, step)) {
            return Ok(Scores::Full(values));
        }
        Ok(best((0..).zip(values).filter(|(id, _)| !self.end_of_text.contains(id)).collect()))
    }
}

//! An edit's rewrites of tensors, applied as rows are read, so that none is ever held whole.

use super::matrix::{Encoded, Matrix};
use crate::data::{Edit, Rewrite};
use crate::support::{Error, Result, simd};

struct Rewritten {
    sources: Vec<Matrix>,
    rewrite: Rewrite,
}

/// The tensor `name` under `edit`. `stored` gives any tensor of its shape as the checkpoint has it.
pub fn read(edit: &Edit, name: &str, stored: impl Fn(&str) -> Result<Matrix>) -> Result<Matrix> {
    let (sources, rewrite) = match edit.tensors.get(name) {
        None => return stored(name),
        Some(Rewrite::Copy { from }) => return stored(from),
        Some(Rewrite::Transposed) => {
            let matrix = Some(stored(name)?).filter(|it| !it.is_encoded());
            let refusal = || Error::input(format!("{name} is quantised"), "leave it as it is");
            return matrix.map(Matrix::transposed).ok_or_else(refusal);
        }
        Some(rewrite @ Rewrite::Gathered { from, .. }) => {
            (from.iter().map(|name| stored(name)).collect::<Result<_>>()?, rewrite.clone())
        }
        Some(rewrite) => (vec![stored(name)?], rewrite.clone()),
    };
    let shape = [sources[0].rows, sources[0].columns];
    Ok(Matrix::encoded(Rewritten { sources, rewrite }, shape))
}

impl Encoded for Rewritten {
    fn decode(&self, row: usize, column: usize, out: &mut [f32]) {
        let Matrix { rows: height, columns: width, .. } = self.sources[0];
        let source =
            if let Rewrite::Gathered { rows, .. } = &self.rewrite { rows[row] } else { row };
        simd::widest(
            #[inline(always)]
            || {
                self.sources[source / height].widen(source % height, column, out);
                match &self.rewrite {
                    Rewrite::Affine { times, plus } => {
                        out.iter_mut().for_each(|value| *value = *value * times + plus);
                    }
                    Rewrite::Scaled { by_row: true, factors } => {
                        let factor = factors[row * factors.len() / height];
                        out.iter_mut().for_each(|value| *value *= factor);
                    }
                    Rewrite::Scaled { factors, .. } => {
                        let mut rest = &mut out[..];
                        for (run, factor) in
                            factors.iter().enumerate().skip(column * factors.len() / width)
                        {
                            let [start, end] =
                                [run, run + 1].map(|it| (it * width).div_ceil(factors.len()));
                            let own =
                                rest.split_off_mut(..(end - start.max(column)).min(rest.len()));
                            own.into_iter().flatten().for_each(|value| *value *= factor);
                        }
                    }
                    _ => {}
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Dtype;

    fn rewritten(rewrite: Rewrite) -> Vec<Vec<f32>> {
        let stored = |name: &str| {
            let first = if name == "a" { 1.0 } else { 10.0 };
            Ok(Matrix::collect(Dtype::F32, [2, 3], |row, out| out.fill(first + row as f32)))
        };
        let matrix = read(&Edit::of_tensors([("a".into(), rewrite)]), "a", stored).unwrap();
        (0..2).map(|row| matrix.columns(1..3).row(row)).collect()
    }

    #[test]
    fn rewrites_hold_for_any_piece_of_a_row() {
        assert_eq!(rewritten(Rewrite::Affine { times: 2.0, plus: 1.0 }), [[3.0; 2], [5.0; 2]]);
        let half = |by_row| Rewrite::Scaled { by_row, factors: vec![1.0, 0.0] };
        assert_eq!(rewritten(half(true)), [[1.0; 2], [0.0; 2]]);
        assert_eq!(rewritten(half(false)), [[1.0, 0.0], [2.0, 0.0]]);
        let gathered = Rewrite::Gathered { from: vec!["a".into(), "b".into()], rows: vec![3, 0] };
        assert_eq!(rewritten(gathered), [[11.0; 2], [1.0; 2]]);
    }
}

//! The forward pass. All tokens go through one layer before the next one's weights are touched.

use candle_core::Tensor;
use ndarray::{Array2, ArrayViewMut2, Axis};

use super::linear::Band;
use super::memory::BAND;
use super::ops::{self, Activate, Normalise};
use super::{Attention, Block, Decoder, Qkv, parallel};
use crate::data::Module;
use crate::model::weights::{FeedForward, Layer, Mlp, Norm};
use crate::model::{Matrix, NormKind};
use crate::support::{Error, Result, interrupt, kernels};

pub(super) struct Pass {
    pub hidden: Array2<f32>,
    /// For each token; infinite in a dense model.
    pub router_margins: Vec<f32>,
}

impl Decoder<'_> {
    pub(super) fn run(
        &self,
        tokens: &[u32],
        positions: &[usize],
        attention: &mut dyn Attention,
    ) -> Result<Pass> {
        let mut stream = self.embed(tokens, positions)?;
        let mut router_margins = vec![f32::INFINITY; tokens.len()];
        for index in 0..self.model.config.layers {
            self.add_layer(index, &mut stream, &mut router_margins, attention)?;
        }
        Ok(Pass { hidden: self.final_states(&stream)?, router_margins })
    }

    /// Takes the residual stream through one layer.
    pub fn layer(
        &self,
        index: usize,
        stream: &mut [f32],
        attention: &mut dyn Attention,
    ) -> Result<()> {
        let mut router_margins = vec![f32::INFINITY; stream.len() / self.width()];
        self.add_layer(index, stream, &mut router_margins, attention)
    }

    pub fn final_states(&self, stream: &[f32]) -> Result<Array2<f32>> {
        ops::array(self.norm(&self.model.weights.norm).apply(stream), self.width())
    }

    fn add_layer(
        &self,
        index: usize,
        stream: &mut [f32],
        router_margins: &mut [f32],
        attention: &mut dyn Attention,
    ) -> Result<()> {
        let (config, layer) = (&self.model.config, &self.model.weights.layers[index]);
        let shape = (router_margins.len(), config.hidden);
        let all = Band { layer: index, start: 0, prefills: &attention.prefills() };
        let mixed = attention.attend(index, self.project(layer, stream, all)?)?;
        if let Some(read) = (index + 1 == config.layers).then(|| attention.read()).flatten() {
            let mut whole = view(shape, stream)?;
            let mut own: Vec<f32> = read.iter().flat_map(|&at| whole.row(at).to_vec()).collect();
            let mut margins: Vec<f32> = read.iter().map(|&at| router_margins[at]).collect();
            self.add_attention(layer, &mixed.select(Axis(0), &read), &mut own, all)?;
            self.add_feed_forward(layer, &mut own, &mut margins, all)?;
            for ((&at, row), margin) in read.iter().zip(own.chunks(config.hidden)).zip(margins) {
                whole.row_mut(at).assign(&ndarray::aview1(row));
                router_margins[at] = margin;
            }
            attention.residual(index, Block::Mlp, whole);
            return Ok(());
        }
        self.add_attention(layer, &mixed, stream, all)?;
        drop(mixed);
        attention.residual(index, Block::Attention, view(shape, stream)?);
        self.add_feed_forward(layer, stream, router_margins, all)?;
        attention.residual(index, Block::Mlp, view(shape, stream)?);
        Ok(())
    }

    /// The residual stream before the first layer.
    pub fn embed(&self, tokens: &[u32], positions: &[usize]) -> Result<Vec<f32>> {
        let (config, weights) = (&self.model.config, &self.model.weights);
        let dtype = self.recipe.dtype;
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= config.vocabulary) {
            return Err(Error::input(
                format!("token id {id} is outside the model's {} tokens", config.vocabulary),
                "use the model whose tokenizer made these ids",
            ));
        }
        if positions.len() != tokens.len() {
            return Err(candle_core::Error::msg("tokens and positions differ in number").into());
        }
        // Gemma keeps its scale in a tensor, so the scale itself is rounded.
        let is_gemma = config.norm == NormKind::RmsPlusOne;
        let scale = config.embedding_scale;
        let scale = if is_gemma { self.formats().steps.round(scale) } else { scale };
        let mut stream = Vec::with_capacity(tokens.len() * config.hidden);
        let [quant, _] = self.recipe.of(Module::Embedding, (0, 1), config.hidden);
        let quantised = quant.map(|quant| self.operand(&weights.embedding, Some(quant)).matrix);
        for (&token, &position) in tokens.iter().zip(positions) {
            let mut row =
                self.rounded_row(quantised.as_ref().unwrap_or(&weights.embedding), token as usize);
            row.iter_mut().for_each(|value| *value *= scale);
            if let Some(table) = &weights.positions {
                let learned = self.rounded_row(table, position.min(table.rows - 1));
                kernels::axpy(1.0, &learned, &mut row);
            }
            dtype.round_all(&mut row);
            stream.extend(row);
        }
        Ok(stream)
    }

    fn project(&self, layer: &Layer, stream: &[f32], all: Band) -> Result<Qkv> {
        let hidden = self.model.config.hidden;
        let widths = layer.qkv.each_ref().map(|linear| linear.matrix.rows);
        let mut outputs = widths.map(|width| Vec::with_capacity(stream.len() / hidden * width));
        let norm = self.norm(&layer.before_attention);
        for (start, band) in (0..).step_by(BAND).zip(stream.chunks(BAND * hidden)) {
            interrupt::check()?;
            let input = ops::tensor(norm.apply(band), hidden)?;
            for (index, (linear, output)) in layer.qkv.iter().zip(&mut outputs).enumerate() {
                let head_norm = layer.qk_norms.as_ref().and_then(|norms| norms.get(index));
                let projected = self.normed(
                    self.linear(
                        [Module::Q, Module::K, Module::V][index],
                        linear,
                        &input,
                        Band { start, ..all },
                    )?,
                    head_norm,
                )?;
                ops::with_values(&projected, |values| output.extend_from_slice(values))?;
            }
        }
        let [q, k, v] = outputs;
        Ok(Qkv {
            q: ops::array(q, widths[0])?,
            k: ops::array(k, widths[1])?,
            v: ops::array(v, widths[2])?,
        })
    }

    fn add_attention(
        &self,
        layer: &Layer,
        mixed: &Array2<f32>,
        stream: &mut [f32],
        all: Band,
    ) -> Result<()> {
        let (hidden, width) = (self.model.config.hidden, layer.output.matrix.columns);
        if mixed.dim() != (stream.len() / hidden, width) {
            return Err(candle_core::Error::msg("attention gave the wrong shape").into());
        }
        let mixed = mixed.as_standard_layout();
        let bands = mixed.as_slice().unwrap_or_default().chunks(BAND * width);
        for (start, (band, stream)) in
            (0..).step_by(BAND).zip(bands.zip(stream.chunks_mut(BAND * hidden)))
        {
            interrupt::check()?;
            let mut input = band.to_vec();
            self.recipe.round(&mut input);
            let change = self.linear(
                Module::O,
                &layer.output,
                &ops::tensor(input, width)?,
                Band { start, ..all },
            )?;
            self.add(&self.normed(change, layer.after_attention.as_ref())?, stream)?;
        }
        Ok(())
    }

    fn add_feed_forward(
        &self,
        layer: &Layer,
        stream: &mut [f32],
        margins: &mut [f32],
        all: Band,
    ) -> Result<()> {
        let config = &self.model.config;
        let norm = self.norm(&layer.before_mlp);
        // Each expert sees only its share of a band.
        let band = BAND * config.experts.as_ref().map_or(1, |e| (e.count / e.chosen).min(4));
        let bands = stream.chunks_mut(band * config.hidden).zip(margins.chunks_mut(band));
        for (start, (stream, margins)) in (0..).step_by(band).zip(bands) {
            interrupt::check()?;
            let input = ops::tensor(norm.apply(stream), config.hidden)?;
            let change = match &layer.feed_forward {
                FeedForward::Dense(mlp) => self.mlp(mlp, &input, Band { start, ..all })?,
                FeedForward::Sparse { router, experts } => {
                    // An expert gets tokens from anywhere, so each has its own scale.
                    self.mixture(router, experts, &input, margins, Band { prefills: &[], ..all })?
                }
            };
            self.add(&self.normed(change, layer.after_mlp.as_ref())?, stream)?;
        }
        Ok(())
    }

    pub(super) fn mlp(&self, mlp: &Mlp, input: &Tensor, band: Band) -> Result<Tensor> {
        let activate =
            Activate { activation: self.model.config.activation, formats: self.formats() };
        let mut inner = self.linear(Module::Up, &mlp.up, input, band)?;
        match &mlp.gate {
            Some(gate) => {
                let other =
                    std::mem::replace(&mut inner, self.linear(Module::Gate, gate, input, band)?);
                inner.inplace_op2(&other, &activate)?
            }
            None => inner.inplace_op1(&activate)?,
        }
        self.linear(Module::Down, &mlp.down, &inner, band)
    }

    fn add(&self, change: &Tensor, stream: &mut [f32]) -> Result<()> {
        let (width, scale) = (self.model.config.hidden, self.model.config.residual_scale);
        let formats = self.formats();
        ops::with_values(change, |change| {
            parallel::for_each_row(stream, width, |token, row| {
                formats.steps.vectorised(
                    #[inline(always)]
                    |steps| {
                        for (value, change) in row.iter_mut().zip(&change[token * width..]) {
                            *value += steps.round(change * scale);
                        }
                    },
                );
                formats.output.round(row);
            });
        })
    }

    fn normed(&self, values: Tensor, norm: Option<&Norm>) -> Result<Tensor> {
        match norm {
            Some(norm) => Ok(values.apply_op1_no_bwd(&self.norm(norm))?),
            None => Ok(values),
        }
    }

    fn norm(&self, norm: &Norm) -> Normalise {
        Normalise {
            kind: self.model.config.norm,
            epsilon: self.model.config.norm_epsilon,
            gain: self.rounded_row(&norm.gain, 0),
            bias: norm.bias.as_ref().map(|bias| self.rounded_row(bias, 0)),
            formats: self.formats(),
        }
    }

    fn rounded_row(&self, matrix: &Matrix, row: usize) -> Vec<f32> {
        let mut values = matrix.row(row);
        self.recipe.dtype.round_all(&mut values);
        values
    }
}

fn view(shape: (usize, usize), values: &mut [f32]) -> Result<ArrayViewMut2<'_, f32>> {
    Ok(ArrayViewMut2::from_shape(shape, values).map_err(candle_core::Error::wrap)?)
}

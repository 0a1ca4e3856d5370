//! A product on the fastest kernel that this CPU has, and as a candle operation.

use candle_core::{CpuStorage, CustomOp1, Layout, Shape};
use pulp::Arch;

use super::gemm::Product;

impl Product<'_> {
    pub fn write(&self, input: &[f32], output: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if super::paired::try_product(self, input, output) {
            return;
        }
        self.write_on(Arch::new(), input, output);
    }
}

impl CustomOp1 for Product<'_> {
    fn name(&self) -> &'static str {
        "mapped-linear"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        let (tokens, inputs) = layout.shape().dims2()?;
        let matrix = &self.weights.matrix;
        if inputs != matrix.columns {
            candle_core::bail!("{inputs} inputs for a matrix that takes {}", matrix.columns);
        }
        let mut output = vec![0.0; tokens * matrix.rows];
        self.write(super::ops::contiguous(x, layout)?, &mut output);
        Ok((CpuStorage::F32(output), (tokens, matrix.rows).into()))
    }
}

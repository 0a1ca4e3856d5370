//! What the targets for capture files share.

use crate::support::container;
use container::{Bytes, Contents, Node, Tensor};

/// Parses a file, then reads from both ends of each tensor in it.
pub fn read(file: Vec<u8>) {
    match container::read(&Bytes::from_vec(file)) {
        Ok(Contents::Tree(tree)) => visit(&tree, &mut 16),
        Ok(Contents::LlamaCpp(file)) => {
            sample(&file.tokens);
            file.step(file.tokens.shape()[0] - 1, file.steps.saturating_sub(1)).unwrap();
        }
        Err(_) => {}
    }
}

fn visit(node: &Node, tensors_left: &mut usize) {
    match node {
        Node::Tensor(tensor) if *tensors_left > 0 => {
            *tensors_left -= 1;
            sample(tensor);
        }
        Node::List(items) => items.iter().for_each(|item| visit(item, tensors_left)),
        Node::Dict(entries) => entries.iter().for_each(|(_, node)| visit(node, tensors_left)),
        _ => {}
    }
}

fn sample(tensor: &Tensor) {
    match *tensor.shape() {
        [] | [0, _, ..] => {}
        [len] if len > 1 << 16 => {}
        [len] => {
            assert!(tensor.floats().ok().is_none_or(|values| values.len() == len));
            assert!(tensor.integers().ok().is_none_or(|values| values.len() == len));
        }
        [rows, _] => {
            for matrix in Tensor::row_major(vec![tensor.clone()]).unwrap_or_default() {
                sample(&matrix.select(0, 0));
                sample(&matrix.select(0, rows - 1));
            }
        }
        [len, ..] => sample(&tensor.select(0, len - 1)),
    }
}

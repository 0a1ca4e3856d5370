//! Spreads independent tasks over the cores, unless waking them would cost more than it saves.

use std::sync::{Mutex, PoisonError};

/// In multiply-adds: about a tenth of a millisecond.
const WORTH_SHARING: usize = 1 << 22;

/// What one element of an element-wise operation costs, in multiply-adds.
const ELEMENT_COST: usize = 32;
const ELEMENTS_A_TASK: usize = 1 << 14;

/// Runs `work` on every task; `cost` is that of all of them. The calling thread takes part, and
/// each thread has one `S` to reuse as scratch space.
pub fn for_each<T, S: Default>(
    cost: usize,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut S, T) + Sync,
) {
    let queue = Mutex::new(tasks);
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || {
        let mut scratch = S::default();
        while let Some(task) = next() {
            work(&mut scratch, task);
        }
    };
    let threads = rayon::current_num_threads().min(1 + cost / WORTH_SHARING);
    if threads == 1 {
        return drain();
    }
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
}

/// Runs `work` on each row of a matrix, with its index.
pub fn for_each_row(values: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let rows_a_task = ELEMENTS_A_TASK.div_ceil(width);
    let cost = values.len() * ELEMENT_COST;
    for_each(
        cost,
        values.chunks_mut(rows_a_task * width).enumerate(),
        |(): &mut (), (task, rows)| {
            for (index, row) in rows.chunks_mut(width).enumerate() {
                work(task * rows_a_task + index, row);
            }
        },
    );
}

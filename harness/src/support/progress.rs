//! Progress reports from long tasks to the command line, which alone prints.

/// Receives the progress of long tasks.
pub trait Progress: Sync {
    /// Starts a task of `total` units of roughly equal cost (0 if unknown), ending the last one.
    fn begin(&self, task: &str, total: u64);
    fn advance(&self, units: u64);
    /// A line that the user should see and that stays on the screen.
    fn note(&self, message: &str);
    /// Ends the current task.
    fn end(&self);
}

/// Shows nothing.
pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn note(&self, _: &str) {}
    fn end(&self) {}
}

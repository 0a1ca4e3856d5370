//! How long work tells the command line where it is. Nothing below the command line prints.

/// Is told how far long work has come.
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

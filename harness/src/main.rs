fn main() -> std::process::ExitCode {
    logitdiff::main()
}

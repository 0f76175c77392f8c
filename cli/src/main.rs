fn main() -> std::process::ExitCode {
    ndlake::run(std::env::args_os()).into()
}

//! The `ndlake` executable. The library of this crate does all the work.

fn main() -> std::process::ExitCode {
    ndlake::run(std::env::args_os()).into()
}

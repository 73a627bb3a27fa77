/// The result of a command. `main` prints an error and exits with status 1.
pub type CliResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

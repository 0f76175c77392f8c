//! What is known of a write apart from its options.

/// How a frame is meant. The default is an append by the rules of `ndlake.spark.write`.
#[derive(Clone, Default)]
pub(crate) struct Intent {
    pub overwrites: bool,
    /// Whether the columns are those of the target's table in SQL. Their values are then decoded, and their types stand for
    /// the stored dtypes.
    pub is_as_table: bool,
    /// Whether the write gives a table of a catalog its columns, which should then show the rows as they were given.
    pub shapes_table: bool,
    /// The positions of the keys, unless the option `index` or the rules decide.
    pub keys: Option<Vec<usize>>,
    /// Whether integer keys are labels.
    pub are_labels: bool,
    /// The positions of columns that are not written.
    pub skipped: Vec<usize>,
    /// A column that has only NULLs, perhaps because an `INSERT` has left it out. No row may then lie in a stored step.
    pub unlisted: Option<String>,
}

//! A ready session on one lake, and the parser for time travel.

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use ndlake_core::{At, Error, Lake};

use crate::LakeCatalog;
use crate::exec::{LakeResult, external, lake_error};

/// Parses one statement of DataFusion's SQL in which a table may be followed by
/// `VERSION AS OF 3`, `VERSION AS OF 'tag'` or `TIMESTAMP AS OF '...'`.
pub fn parse(sql: &str) -> Result<Statement> {
    let mut tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location().map_err(ParserError::from)?;
    // The dialects that know these clauses take no tags and have no "quoted" names. So each
    // clause becomes the named argument that the table functions take too.
    let mut at = 0;
    while at < tokens.len() {
        let next: Vec<usize> =
            (at..tokens.len()).filter(|&index| !matches!(tokens[index].token, Token::Whitespace(_))).take(5).collect();
        let is = |position: usize, keyword: &str| {
            next.get(position).is_some_and(|&index| matches!(&tokens[index].token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(keyword)))
        };
        let argument = [("VERSION", "version"), ("TIMESTAMP", "as_of")]
            .into_iter()
            .find(|(keyword, _)| is(0, keyword) && is(1, "AS") && is(2, "OF"));
        if let (Some((_, name)), Some(&value)) = (argument, next.get(3 + usize::from(is(3, "TIMESTAMP"))))
            && matches!(tokens[value].token, Token::Number(..) | Token::SingleQuotedString(_))
        {
            let clause = [
                Token::LParen,
                Token::make_word(name, None),
                Token::RArrow,
                tokens[value].token.clone(),
                Token::RParen,
            ];
            tokens.splice(at..=value, clause.map(TokenWithSpan::wrap));
        }
        at += 1;
    }
    let mut statements = DFParserBuilder::new(tokens).build()?.parse_statements()?;
    match (statements.pop_front(), statements.is_empty()) {
        (Some(statement), true) => Ok(statement),
        _ => plan_err!("give exactly one SQL statement"),
    }
}

/// A `SessionContext` whose default catalog, `lake`, is one lake.
pub struct Session {
    context: SessionContext,
    catalog: LakeCatalog,
    /// Keeps the catalog at one version while a query is planned.
    planning: tokio::sync::Mutex<()>,
}

impl Session {
    /// A session on the head of `main`.
    pub fn new(lake: &Lake) -> LakeResult<Self> {
        Session::at(lake, At::Head)
    }

    /// A session on a version, tag or branch. `INSERT` needs a branch.
    pub fn at(lake: &Lake, at: impl Into<At>) -> LakeResult<Self> {
        let config = SessionConfig::new()
            .with_default_catalog_and_schema("lake", crate::catalog::TENSOR_SCHEMA)
            .with_information_schema(true);
        let (context, catalog) = (SessionContext::new_with_config(config), LakeCatalog::new(lake, at)?);
        catalog.register(&context, "lake").map_err(lake_error)?;
        Ok(Session { context, catalog, planning: Default::default() })
    }

    /// The context, to add functions or other catalogs to.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// Plans a query against the newest version that the lake's handle knows.
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        let (statement, _planning) = (parse(sql)?, self.planning.lock().await);
        self.catalog.refresh().map_err(external)?;
        self.context.execute_logical_plan(self.context.state().statement_to_plan(statement).await?).await
    }
}

/// Runs a future until it ends, or this thread's [`with_interrupt`](ndlake_core::with_interrupt) hook
/// says to stop. A runtime of its own costs little, and a forked child inherits none.
pub fn block_on<T>(future: impl Future<Output = LakeResult<T>>) -> LakeResult<T> {
    let runtime = tokio::runtime::Runtime::new().map_err(|error| Error::io("threads", &error))?;
    let interrupt = async {
        while ndlake_core::check_interrupt().is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    runtime.block_on(async {
        tokio::select! {
            result = future => result,
            () = interrupt => Err(Error::Interrupted),
        }
    })
}

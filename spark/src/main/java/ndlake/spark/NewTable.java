package ndlake.spark;

import java.util.Set;
import org.apache.spark.sql.connector.catalog.StagedTable;
import org.apache.spark.sql.connector.catalog.SupportsWrite;
import org.apache.spark.sql.connector.catalog.TableCapability;
import org.apache.spark.sql.connector.write.LogicalWriteInfo;
import org.apache.spark.sql.connector.write.WriteBuilder;
import org.apache.spark.sql.connector.write.WriterCommitMessage;
import org.apache.spark.sql.types.StructType;

/** A table that CREATE or REPLACE makes. Its write is the one version that creates it. */
final class NewTable implements StagedTable, SupportsWrite {
  private final Target target;
  private final StructType schema;
  private final LakeWrite.Mode mode;
  private boolean hasQuery;

  NewTable(Target target, StructType schema, LakeWrite.Mode mode) {
    this.target = target;
    this.schema = schema;
    this.mode = mode;
  }

  @Override
  public String name() {
    return target.name();
  }

  @Override
  @SuppressWarnings("deprecation") // Spark 3.5 still requires it.
  public StructType schema() {
    return schema;
  }

  @Override
  public Set<TableCapability> capabilities() {
    return Set.of(TableCapability.BATCH_WRITE, TableCapability.TRUNCATE);
  }

  @Override
  public WriteBuilder newWriteBuilder(LogicalWriteInfo info) {
    hasQuery = true;
    return new LakeWrite.Builder(target, mode, info);
  }

  @Override
  public void commitStagedChanges() {
    if (!hasQuery) {
      new LakeWrite(target, mode, schema, null).toBatch().commit(new WriterCommitMessage[0]);
    }
  }

  @Override
  public void abortStagedChanges() {
    // Nothing exists before the write commits, and a failed write cleans up after itself.
  }
}

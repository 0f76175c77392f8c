package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.time.ZoneId;
import java.time.ZoneOffset;
import java.util.Arrays;
import java.util.Locale;
import java.util.Objects;
import org.apache.spark.sql.connector.write.BatchWrite;
import org.apache.spark.sql.connector.write.DataWriterFactory;
import org.apache.spark.sql.connector.write.LogicalWriteInfo;
import org.apache.spark.sql.connector.write.PhysicalWriteInfo;
import org.apache.spark.sql.connector.write.SupportsTruncate;
import org.apache.spark.sql.connector.write.Write;
import org.apache.spark.sql.connector.write.WriteBuilder;
import org.apache.spark.sql.connector.write.WriterCommitMessage;
import org.apache.spark.sql.connector.write.streaming.StreamingDataWriterFactory;
import org.apache.spark.sql.connector.write.streaming.StreamingWrite;
import org.apache.spark.sql.internal.connector.SupportsStreamingUpdateAsAppend;
import org.apache.spark.sql.types.StructType;

/**
 * A write, which is one version, or one for each batch of a stream.
 *
 * <p>Which chunk a row belongs to depends on all rows, since they decide the labels and the shape.
 * So Spark cannot be given the distribution beforehand. The tasks only spool their rows, and the
 * commit has {@link Jobs} shuffle them by chunk.
 *
 * @param queryId a stream's id, which its checkpoint keeps
 */
record LakeWrite(Target target, Mode mode, StructType schema, String queryId) implements Write {
  enum Mode {
    APPEND,
    OVERWRITE,
    CREATE
  }

  /** An append sets the cells that it lists, which is what a stream's update mode asks for. */
  static final class Builder implements SupportsTruncate, SupportsStreamingUpdateAsAppend {
    private final LakeWrite write;
    private boolean overwrites;

    Builder(Target target, Mode mode, LogicalWriteInfo info) {
      write =
          new LakeWrite(
              target.with(info.options().asCaseSensitiveMap()),
              mode,
              info.schema(),
              info.queryId());
    }

    @Override
    public WriteBuilder truncate() {
      overwrites = true;
      return this;
    }

    @Override
    public Write build() {
      Mode mode = overwrites && write.mode == Mode.APPEND ? Mode.OVERWRITE : write.mode;
      return new LakeWrite(write.target, mode, write.schema, write.queryId);
    }
  }

  /** {@code batch} names a stream's batch, so that it lands once however often it is run. */
  private JsonNode json(String batch) {
    return target
        .json()
        .<ObjectNode>setAll(Json.object("schema", schema))
        .put("mode", mode.name().toLowerCase(Locale.ROOT))
        .put("batch", batch);
  }

  private RowWriter.Factory factory(String batch) {
    Json.ask("check", json(batch));
    // An INSERT casts a TIMESTAMP to the session's local time, so every write to a catalog does.
    ZoneId zone = target.kind() == Target.Kind.PATH ? ZoneOffset.UTC : Times.sessionZone();
    return new RowWriter.Factory(json(batch).toString(), schema, zone);
  }

  /** A task that has failed has no message. */
  private static byte[][] bytesOf(WriterCommitMessage[] messages) {
    return Arrays.stream(messages)
        .filter(Objects::nonNull)
        .map(message -> ((RowWriter.Message) message).bytes)
        .toArray(byte[][]::new);
  }

  private void commit(String batch, WriterCommitMessage[] messages) {
    String write = json(batch).toString();
    Native.commit(write, bytesOf(messages), new Jobs(write), Jobs.context().defaultParallelism());
  }

  private void discard(WriterCommitMessage[] messages) {
    Native.discard(json(null).toString(), bytesOf(messages));
  }

  @Override
  public BatchWrite toBatch() {
    return new BatchWrite() {
      @Override
      public DataWriterFactory createBatchWriterFactory(PhysicalWriteInfo info) {
        return factory(null);
      }

      /** Any attempt's rows will do, and with a coordinator an executor's loss can fail the job. */
      @Override
      public boolean useCommitCoordinator() {
        return false;
      }

      @Override
      public void commit(WriterCommitMessage[] messages) {
        LakeWrite.this.commit(null, messages);
      }

      @Override
      public void abort(WriterCommitMessage[] messages) {
        discard(messages);
      }

      @Override
      public String toString() {
        return description();
      }
    };
  }

  @Override
  public StreamingWrite toStreaming() {
    return new StreamingWrite() {
      @Override
      public StreamingDataWriterFactory createStreamingWriterFactory(PhysicalWriteInfo info) {
        return factory(queryId);
      }

      @Override
      public boolean useCommitCoordinator() {
        return false;
      }

      @Override
      public void commit(long epoch, WriterCommitMessage[] messages) {
        LakeWrite.this.commit("batch %d of the stream %s".formatted(epoch, queryId), messages);
      }

      @Override
      public void abort(long epoch, WriterCommitMessage[] messages) {
        discard(messages);
      }

      @Override
      public String toString() {
        return description();
      }
    };
  }

  @Override
  public String description() {
    return "write to \"%s\"".formatted(target.name());
  }

  @Override
  public String toString() {
    return description();
  }
}

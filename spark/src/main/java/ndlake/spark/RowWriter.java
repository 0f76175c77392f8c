package ndlake.spark;

import java.time.ZoneId;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.connector.write.DataWriter;
import org.apache.spark.sql.connector.write.DataWriterFactory;
import org.apache.spark.sql.connector.write.WriterCommitMessage;
import org.apache.spark.sql.connector.write.streaming.StreamingDataWriterFactory;
import org.apache.spark.sql.types.StructType;

/** Spools the rows of one task. Only the driver's commit makes them part of the lake. */
final class RowWriter implements DataWriter<InternalRow> {
  private final RowBuffer rows;
  private final long task;

  /** Says where a task's rows are. */
  static final class Message implements WriterCommitMessage {
    final byte[] bytes;

    Message(byte[] bytes) {
      this.bytes = bytes;
    }
  }

  /** The write's JSON holds the storage's keys, so this is no record that would print it. */
  static final class Factory implements DataWriterFactory, StreamingDataWriterFactory {
    private final String write;
    private final StructType schema;
    private final ZoneId zone;

    Factory(String write, StructType schema, ZoneId zone) {
      this.write = write;
      this.schema = schema;
      this.zone = zone;
    }

    @Override
    public DataWriter<InternalRow> createWriter(int partition, long taskId) {
      return new RowWriter(write, schema, zone);
    }

    @Override
    public DataWriter<InternalRow> createWriter(int partition, long taskId, long epoch) {
      return createWriter(partition, taskId);
    }
  }

  private RowWriter(String write, StructType schema, ZoneId zone) {
    rows = new RowBuffer(schema, zone);
    task = Native.startSpool(write);
  }

  @Override
  public void write(InternalRow row) {
    if (rows.add(row)) {
      Native.push(task, rows.drain());
    }
  }

  @Override
  public WriterCommitMessage commit() {
    if (!rows.isEmpty()) {
      Native.push(task, rows.drain());
    }
    return new Message(Native.finish(task));
  }

  @Override
  public void abort() {
    close();
  }

  @Override
  public void close() {
    Native.close(task);
  }
}

package ndlake.spark;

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

    Factory(String write, StructType schema) {
      this.write = write;
      this.schema = schema;
    }

    @Override
    public DataWriter<InternalRow> createWriter(int partition, long taskId) {
      return new RowWriter(write, schema);
    }

    @Override
    public DataWriter<InternalRow> createWriter(int partition, long taskId, long epoch) {
      return createWriter(partition, taskId);
    }
  }

  private RowWriter(String write, StructType schema) {
    rows = new RowBuffer(schema);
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

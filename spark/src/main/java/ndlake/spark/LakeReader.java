package ndlake.spark;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.connector.metric.CustomTaskMetric;
import org.apache.spark.sql.connector.read.InputPartition;
import org.apache.spark.sql.connector.read.PartitionReader;
import org.apache.spark.sql.connector.read.PartitionReaderFactory;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarBatch;

/**
 * Reads one part. Each batch is copied to the heap, since Spark may close a reader while another of
 * its threads still looks at the rows.
 */
final class LakeReader implements PartitionReader<ColumnarBatch> {
  private final StructType schema;
  private final long task;
  private byte[] bytes;
  private ColumnarBatch batch;
  private long[] counts = new long[0];

  /** The pin holds the storage's keys, so this is no record that would print it. */
  static final class Factory implements PartitionReaderFactory {
    private final String pin;
    private final StructType schema;

    Factory(String pin, StructType schema) {
      this.pin = pin;
      this.schema = schema;
    }

    @Override
    public boolean supportColumnarReads(InputPartition partition) {
      return true;
    }

    @Override
    public PartitionReader<ColumnarBatch> createColumnarReader(InputPartition partition) {
      Part part = (Part) partition;
      return new LakeReader(schema, Native.startRead(pin, part.plan.value(), part.bytes));
    }

    @Override
    public PartitionReader<InternalRow> createReader(InputPartition partition) {
      throw new UnsupportedOperationException("ndlake gives only columnar batches");
    }
  }

  LakeReader(StructType schema, long task) {
    this.schema = schema;
    this.task = task;
  }

  /** The batch at the start of some bytes. */
  static ColumnarBatch batchIn(byte[] bytes, StructType schema) {
    ByteBuffer sections = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
    int rows = (int) sections.getLong();
    ColumnVector[] columns = new ColumnVector[schema.length()];
    for (int index = 0; index < columns.length; index++) {
      columns[index] = new BatchColumn(schema.fields()[index].dataType(), rows, bytes, sections);
    }
    return new ColumnarBatch(columns, rows);
  }

  @Override
  public boolean next() {
    bytes = Native.next(task, bytes);
    counts = Native.counts(task);
    batch = bytes == null ? null : batchIn(bytes, schema);
    return batch != null;
  }

  @Override
  public ColumnarBatch get() {
    return batch;
  }

  @Override
  public CustomTaskMetric[] currentMetricsValues() {
    return Metrics.of(counts);
  }

  @Override
  public void close() {
    Native.close(task);
  }
}

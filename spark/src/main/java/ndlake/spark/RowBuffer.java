package ndlake.spark;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.time.ZoneId;
import java.util.Arrays;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.types.StructType;

/** Turns rows into the bytes of a batch. */
final class RowBuffer {
  /** A batch of this size stays in the CPU's cache, and is no large object for the collector. */
  private static final int BATCH_BYTES = 384 << 10;

  private final ColumnBuffer[] columns;

  /** The rows in a full batch if all have one size, and otherwise 0. */
  private final int fixedRows;

  private int rows;

  /** A TIMESTAMP becomes the local time of {@code zone}. */
  RowBuffer(StructType schema, ZoneId zone) {
    columns =
        Arrays.stream(schema.fields())
            .map(field -> new ColumnBuffer(field.dataType(), zone))
            .toArray(ColumnBuffer[]::new);
    boolean isFixed = Arrays.stream(columns).allMatch(ColumnBuffer::isFixed);
    fixedRows = isFixed ? BATCH_BYTES / schema.defaultSize() + 1 : 0;
  }

  /** Adds a row, and returns whether the batch is then full. */
  boolean add(InternalRow row) {
    for (int index = 0; index < columns.length; index++) {
      columns[index].add(row, index);
    }
    rows++;
    return fixedRows > 0 ? rows >= fixedRows : size() >= BATCH_BYTES;
  }

  boolean isEmpty() {
    return rows == 0;
  }

  private int size() {
    int size = 8;
    for (ColumnBuffer column : columns) {
      size += column.size();
    }
    return size;
  }

  /** Returns the batch, which some zeros follow, and begins the next. */
  byte[] drain() {
    byte[] bytes = new byte[size()];
    ByteBuffer out = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN).putLong(rows);
    for (ColumnBuffer column : columns) {
      column.drainTo(out);
    }
    rows = 0;
    return bytes;
  }
}

package ndlake.spark;

import java.math.BigDecimal;
import java.math.BigInteger;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.BinaryType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.StringType;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarArray;
import org.apache.spark.sql.vectorized.ColumnarMap;
import org.apache.spark.unsafe.Platform;
import org.apache.spark.unsafe.types.UTF8String;

/** One column in the bytes of a batch, whose form the Rust module {@code exchange} describes. */
final class BatchColumn extends ColumnVector {
  private final byte[] bytes;
  private final int rows;
  private final boolean hasNull;
  private final List<BatchColumn> children = new ArrayList<>();

  // Where the sections begin in the bytes.
  private final int known;
  private final int offsets;
  private final int values;

  /** Takes the column's sections from the front of {@code sections}, which wraps the bytes. */
  BatchColumn(DataType type, int rows, byte[] bytes, ByteBuffer sections) {
    super(type);
    boolean isText = type instanceof StringType || type instanceof BinaryType;
    boolean isNested = type instanceof ArrayType || type instanceof StructType;
    this.bytes = bytes;
    this.rows = rows;
    this.hasNull = sections.getLong(sections.position()) > 0;
    this.known = take(sections);
    this.offsets = isText || type instanceof ArrayType ? take(sections) : 0;
    this.values = isNested ? 0 : take(sections);

    if (type instanceof ArrayType array) {
      children.add(new BatchColumn(array.elementType(), offset(rows), bytes, sections));
    } else if (type instanceof StructType struct) {
      for (StructField field : struct.fields()) {
        children.add(new BatchColumn(field.dataType(), rows, bytes, sections));
      }
    }
  }

  /** Skips a section, and returns where its content begins. */
  private static int take(ByteBuffer sections) {
    int length = (int) sections.getLong();
    int start = sections.position();
    sections.position(start + (length + 7) / 8 * 8);
    return start;
  }

  private boolean bit(int section, int row) {
    return ((bytes[section + (row >>> 3)] >> (row & 7)) & 1) != 0;
  }

  private int offset(int row) {
    return Platform.getInt(bytes, Platform.BYTE_ARRAY_OFFSET + offsets + 4L * row);
  }

  private long address(int row, long width) {
    return Platform.BYTE_ARRAY_OFFSET + values + width * row;
  }

  @Override
  public boolean hasNull() {
    return hasNull;
  }

  @Override
  public int numNulls() {
    int count = 0;
    for (int row = 0; hasNull && row < rows; row++) {
      count += isNullAt(row) ? 1 : 0;
    }
    return count;
  }

  @Override
  public boolean isNullAt(int row) {
    return hasNull && !bit(known, row);
  }

  @Override
  public boolean getBoolean(int row) {
    return bit(values, row);
  }

  @Override
  public byte getByte(int row) {
    return bytes[values + row];
  }

  @Override
  public short getShort(int row) {
    return Platform.getShort(bytes, address(row, 2));
  }

  @Override
  public int getInt(int row) {
    return Platform.getInt(bytes, address(row, 4));
  }

  @Override
  public long getLong(int row) {
    return Platform.getLong(bytes, address(row, 8));
  }

  @Override
  public float getFloat(int row) {
    return Platform.getFloat(bytes, address(row, 4));
  }

  @Override
  public double getDouble(int row) {
    return Platform.getDouble(bytes, address(row, 8));
  }

  @Override
  public Decimal getDecimal(int row, int precision, int scale) {
    if (isNullAt(row)) {
      return null;
    }
    long low = Platform.getLong(bytes, address(row, 16));
    long high = Platform.getLong(bytes, address(row, 16) + 8);
    BigInteger unscaled =
        new BigInteger(ByteBuffer.allocate(16).putLong(high).putLong(low).array());
    return Decimal.apply(new BigDecimal(unscaled, scale), precision, scale);
  }

  @Override
  public UTF8String getUTF8String(int row) {
    int start = offset(row);
    return isNullAt(row)
        ? null
        : UTF8String.fromBytes(bytes, values + start, offset(row + 1) - start);
  }

  @Override
  public byte[] getBinary(int row) {
    return isNullAt(row)
        ? null
        : Arrays.copyOfRange(bytes, values + offset(row), values + offset(row + 1));
  }

  @Override
  public ColumnarArray getArray(int row) {
    int start = offset(row);
    return isNullAt(row) ? null : new ColumnarArray(getChild(0), start, offset(row + 1) - start);
  }

  @Override
  public ColumnarMap getMap(int row) {
    throw new UnsupportedOperationException("no tensor holds maps");
  }

  @Override
  public ColumnVector getChild(int index) {
    return children.get(index);
  }

  @Override
  public void close() {
    // The bytes are on the heap.
  }
}

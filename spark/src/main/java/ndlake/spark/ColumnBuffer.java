package ndlake.spark;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.time.ZoneId;
import java.time.zone.ZoneRules;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.SpecializedGetters;
import org.apache.spark.sql.catalyst.util.ArrayData;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.DecimalType;
import org.apache.spark.sql.types.StructField;
import org.apache.spark.sql.types.StructType;

/** Collects one column of a batch, in the form that the Rust module {@code exchange} describes. */
final class ColumnBuffer {
  /** How a type's values are kept, and the bytes that each takes if that is fixed. */
  private enum Kind {
    VOID(0),
    BOOLEAN(0),
    BYTE(1),
    SHORT(2),
    INT(4),
    FLOAT(4),
    LONG(8),
    TIMESTAMP(8),
    DOUBLE(8),
    DECIMAL(16),
    STRING(0),
    BINARY(0),
    ARRAY(0),
    STRUCT(0);

    final int width;

    Kind(int width) {
      this.width = width;
    }
  }

  private final DataType type;
  private final Kind kind;
  private final ZoneRules zone;
  private final List<ColumnBuffer> children = new ArrayList<>();
  private final BitSet nulls = new BitSet();
  private final BitSet booleans = new BitSet();
  private ByteBuffer values = allocate(64);

  /** For text and arrays, where each value ends. */
  private ByteBuffer ends = allocate(64);

  private int rows;

  ColumnBuffer(DataType type, ZoneId zone) {
    this.zone = zone.getRules();
    this.type = type;
    this.kind = kindOf(type);
    if (type instanceof ArrayType array) {
      children.add(new ColumnBuffer(array.elementType(), zone));
    } else if (type instanceof StructType struct) {
      for (StructField field : struct.fields()) {
        children.add(new ColumnBuffer(field.dataType(), zone));
      }
    }
  }

  /** The native library has refused any other type before the first row comes. */
  private static Kind kindOf(DataType type) {
    return switch (type.typeName().split("[ (]", 2)[0]) {
      case "void" -> Kind.VOID;
      case "boolean" -> Kind.BOOLEAN;
      case "byte" -> Kind.BYTE;
      case "short" -> Kind.SHORT;
      case "integer", "date" -> Kind.INT;
      case "float" -> Kind.FLOAT;
      case "timestamp" -> Kind.TIMESTAMP;
      case "long", "timestamp_ntz", "interval" -> Kind.LONG;
      case "double" -> Kind.DOUBLE;
      case "decimal" -> Kind.DECIMAL;
      case "string" -> Kind.STRING;
      case "binary" -> Kind.BINARY;
      case "array" -> Kind.ARRAY;
      case "struct" -> Kind.STRUCT;
      default -> throw new LakeException("a tensor cannot hold the type " + type.sql());
    };
  }

  static ByteBuffer allocate(int bytes) {
    return ByteBuffer.allocate(bytes).order(ByteOrder.LITTLE_ENDIAN);
  }

  private static ByteBuffer withRoom(ByteBuffer buffer, int bytes) {
    if (buffer.remaining() >= bytes) {
      return buffer;
    }
    return allocate(Math.addExact(2 * buffer.position(), bytes)).put(buffer.flip());
  }

  /** Whether all values take the same bytes. */
  boolean isFixed() {
    return kind.width > 0;
  }

  private boolean hasEnds() {
    return kind == Kind.STRING || kind == Kind.BINARY || kind == Kind.ARRAY;
  }

  /** Adds the value at a position of a row or an array. A null {@code from} adds NULL. */
  void add(SpecializedGetters from, int position) {
    if (values.remaining() < kind.width) {
      values = withRoom(values, kind.width);
    }
    if (from == null || from.isNullAt(position)) {
      addNull();
    } else {
      switch (kind) {
        case LONG -> values.putLong(from.getLong(position));
        case DOUBLE -> values.putDouble(from.getDouble(position));
        case FLOAT -> values.putFloat(from.getFloat(position));
        case INT -> values.putInt(from.getInt(position));
        default -> addOther(from, position);
      }
    }
    if (hasEnds()) {
      int end = kind == Kind.ARRAY ? children.get(0).rows : values.position();
      ends = withRoom(ends, 4).putInt(end);
    }
    rows++;
  }

  private void addNull() {
    nulls.set(rows);
    for (int index = 0; index < kind.width; index++) {
      values.put((byte) 0);
    }
    if (kind == Kind.STRUCT) {
      children.forEach(field -> field.add(null, 0));
    }
  }

  /** The rarer kinds, apart from {@link #add} so that the JIT can inline that. */
  private void addOther(SpecializedGetters from, int position) {
    switch (kind) {
      case BOOLEAN -> booleans.set(rows, from.getBoolean(position));
      case BYTE -> values.put(from.getByte(position));
      case SHORT -> values.putShort(from.getShort(position));
      case TIMESTAMP -> values.putLong(Times.local(from.getLong(position), zone));
      case STRING -> addBytes(from.getUTF8String(position).getBytes());
      case BINARY -> addBytes(from.getBinary(position));
      case DECIMAL -> {
        DecimalType decimal = (DecimalType) type;
        var number = from.getDecimal(position, decimal.precision(), decimal.scale());
        var unscaled = number.toJavaBigDecimal().setScale(decimal.scale()).unscaledValue();
        values.putLong(unscaled.longValue()).putLong(unscaled.shiftRight(64).longValue());
      }
      case ARRAY -> {
        ArrayData array = from.getArray(position);
        ColumnBuffer items = children.get(0);
        for (int item = 0; item < array.numElements(); item++) {
          items.add(array, item);
        }
      }
      case STRUCT -> {
        InternalRow struct = from.getStruct(position, children.size());
        for (int field = 0; field < children.size(); field++) {
          children.get(field).add(struct, field);
        }
      }
      default -> throw new IllegalStateException(kind + " has no value here");
    }
  }

  private void addBytes(byte[] bytes) {
    values = withRoom(values, bytes.length).put(bytes);
  }

  /** At least the bytes that {@link #drainTo} writes. */
  int size() {
    int size = 64 + rows / 4 + values.position() + ends.position();
    for (ColumnBuffer child : children) {
      size += child.size();
    }
    return size;
  }

  private static void endSection(ByteBuffer out) {
    out.position((out.position() + 7) / 8 * 8);
  }

  private void putBits(ByteBuffer out, BitSet bits) {
    int length = (rows + 7) / 8;
    endSection(out.putLong(length).put(Arrays.copyOf(bits.toByteArray(), length)));
  }

  /** Writes the column's sections to a buffer of zeros, and begins anew. */
  void drainTo(ByteBuffer out) {
    if (nulls.isEmpty()) {
      out.putLong(0);
    } else {
      nulls.flip(0, rows);
      putBits(out, nulls);
    }
    if (hasEnds()) {
      endSection(out.putLong(4L + ends.position()).putInt(0).put(ends.flip()));
    }
    switch (kind) {
      case BOOLEAN -> putBits(out, booleans);
      case VOID, ARRAY, STRUCT -> children.forEach(child -> child.drainTo(out));
      default -> endSection(out.putLong(values.position()).put(values.flip()));
    }

    nulls.clear();
    booleans.clear();
    values.clear();
    ends.clear();
    rows = 0;
  }
}

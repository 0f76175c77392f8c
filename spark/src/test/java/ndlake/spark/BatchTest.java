package ndlake.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.time.ZoneOffset;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import org.apache.spark.sql.catalyst.InternalRow;
import org.apache.spark.sql.catalyst.expressions.GenericInternalRow;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection;
import org.apache.spark.sql.catalyst.util.GenericArrayData;
import org.apache.spark.sql.types.ArrayType;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.Decimal;
import org.apache.spark.sql.types.StructType;
import org.apache.spark.sql.vectorized.ColumnarBatch;
import org.apache.spark.unsafe.types.UTF8String;
import org.junit.jupiter.api.Test;

class BatchTest {
  private final Random random = new Random(0);

  private Object draw(DataType type) {
    if (random.nextInt(5) == 0) {
      return null;
    } else if (type instanceof StructType struct) {
      return row(struct);
    } else if (type instanceof ArrayType array) {
      return new GenericArrayData(
          random.ints(random.nextInt(4)).mapToObj(unused -> draw(array.elementType())).toArray());
    }
    return switch (type.typeName()) {
      case "boolean" -> random.nextBoolean();
      case "byte" -> (byte) random.nextInt();
      case "short" -> (short) random.nextInt();
      case "integer" -> random.nextInt();
      case "long" -> random.nextLong();
      case "float" -> random.nextFloat();
      case "double" -> random.nextDouble();
      case "string" -> UTF8String.fromString("é".repeat(random.nextInt(40)));
      case "binary" -> new byte[random.nextInt(3)];
      default -> Decimal.apply(random.nextLong() + "123.45");
    };
  }

  private InternalRow row(StructType schema) {
    Object[] values = new Object[schema.length()];
    for (int index = 0; index < values.length; index++) {
      values[index] = draw(schema.fields()[index].dataType());
    }
    return new GenericInternalRow(values);
  }

  @Test
  void rowsOfEveryTypeComeBackFromSeveralBatches() {
    StructType schema =
        StructType.fromDDL(
            "a boolean, b byte, c short, d int, e long, f float, g double, h string, i binary,"
                + " j decimal(25, 2), k array<array<string>>, l struct<re: float, im: boolean>");
    UnsafeProjection comparable = UnsafeProjection.create(schema);
    RowBuffer buffer = new RowBuffer(schema, ZoneOffset.UTC);
    for (int batches = 0; batches < 3; batches++) {
      List<InternalRow> given = new ArrayList<>();
      do {
        given.add(row(schema));
      } while (!buffer.add(given.get(given.size() - 1)));
      assertFalse(buffer.isEmpty());

      ColumnarBatch batch = LakeReader.batchIn(buffer.drain(), schema);
      assertEquals(given.size(), batch.numRows());
      for (int row = 0; row < given.size(); row++) {
        assertEquals(comparable.apply(given.get(row)).copy(), comparable.apply(batch.getRow(row)));
      }
    }
  }
}

package ndlake.spark;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.UncheckedIOException;
import org.apache.spark.sql.types.DataType;
import org.apache.spark.sql.types.StructType;

/** Builds requests for the native library, and reads its answers. */
final class Json {
  private static final ObjectMapper MAPPER = new ObjectMapper();

  private Json() {}

  /** An object from names that are each followed by their value. */
  static ObjectNode object(Object... namesAndValues) {
    ObjectNode object = MAPPER.createObjectNode();
    for (int index = 0; index < namesAndValues.length; index += 2) {
      object.set((String) namesAndValues[index], of(namesAndValues[index + 1]));
    }
    return object;
  }

  static ArrayNode array(Object... values) {
    ArrayNode array = MAPPER.createArrayNode();
    for (Object value : values) {
      array.add(of(value));
    }
    return array;
  }

  private static JsonNode of(Object value) {
    if (value instanceof DataType type) {
      return parse(type.json());
    }
    return value instanceof JsonNode node ? node : MAPPER.valueToTree(value);
  }

  static JsonNode parse(String text) {
    try {
      return MAPPER.readTree(text);
    } catch (JsonProcessingException failure) {
      throw new UncheckedIOException(failure);
    }
  }

  /** The field {@code schema} of an answer. */
  static StructType schemaIn(JsonNode answer) {
    return (StructType) DataType.fromJson(answer.get("schema").toString());
  }

  /** Sends the request of this name. */
  static JsonNode ask(String name, JsonNode request) {
    return parse(Native.ask(object(name, request).toString()));
  }
}

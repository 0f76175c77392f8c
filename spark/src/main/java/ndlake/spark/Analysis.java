package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * What a catalog knows of one query while Spark loads and plans its tables, one after the other.
 */
final class Analysis {
  private final Map<Given, JsonNode> pins = new ConcurrentHashMap<>();
  private final Set<String> readTables = ConcurrentHashMap.newKeySet();

  /** The version for some options. It is settled once, so that all tables of the query agree. */
  JsonNode pin(Given given) {
    return pins.computeIfAbsent(given, Given::pin);
  }

  void noteRead(String table) {
    readTables.add(table);
  }

  boolean reads(String table) {
    return readTables.contains(table);
  }
}

package ndlake.spark;

import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.Locale;
import java.util.Map;

/**
 * What a write goes to.
 *
 * @param version the version at which the statement has found the table, or null
 * @param isRead whether the statement also reads the table
 */
record Target(Kind kind, Given given, String name, Long version, boolean isRead) {
  /** How Spark has named the target. */
  enum Kind {
    PATH,
    TABLE,
    NEW_TABLE
  }

  Target with(Map<String, String> options) {
    return new Target(kind, given.with(options), name, version, isRead);
  }

  ObjectNode json() {
    return Json.object("given", given.json(), "name", name, "isRead", isRead)
        .put("target", kind.name().toLowerCase(Locale.ROOT))
        .put("found", version);
  }
}

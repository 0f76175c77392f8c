package ndlake.spark;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Set;

/** A lake's location, its catalog's settings and the options of one read or write. */
record Given(String location, Map<String, String> catalog, Map<String, String> options) {
  /** The options that say which table is meant, or that are Spark's own. */
  private static final Set<String> NOT_PASSED_ON =
      Set.of("path", "tensor", "checkpointlocation", "queryname");

  static final Set<String> VERSION_OPTIONS = Set.of("version", "versionasof", "timestampasof");

  /** An option's name, in which letter case and underscores do not matter. */
  static String keyOf(String name) {
    return name.toLowerCase(Locale.ROOT).replace("_", "");
  }

  /** Adds some options. */
  Given with(Map<String, String> more) {
    Map<String, String> all = new HashMap<>(options);
    more.forEach(
        (name, value) -> {
          if (value != null && !NOT_PASSED_ON.contains(keyOf(name)) && !name.startsWith("__")) {
            all.keySet().removeIf(other -> keyOf(other).equals(keyOf(name)));
            all.put(name, value);
          }
        });
    return new Given(location, catalog, all);
  }

  /** Leaves out the options with these keys. */
  Given without(Set<String> keys) {
    Map<String, String> others = new HashMap<>(options);
    others.keySet().removeIf(name -> keys.contains(keyOf(name)));
    return new Given(location, catalog, others);
  }

  boolean has(String key) {
    return options.keySet().stream().anyMatch(name -> keyOf(name).equals(key));
  }

  JsonNode json() {
    return Json.object("location", location, "catalog", catalog, "options", options);
  }

  /** Settles the version that the options ask for. A time without a zone is in the session's. */
  JsonNode pin() {
    Map<String, String> zoned = new HashMap<>(options);
    zoned.replaceAll(
        (name, value) -> keyOf(name).equals("timestampasof") ? Times.inUtc(value) : value);
    return Json.ask("pin", new Given(location, catalog, zoned).json());
  }

  /** Options may hold secrets, so no log may show them. */
  @Override
  public String toString() {
    return "options of ndlake";
  }
}

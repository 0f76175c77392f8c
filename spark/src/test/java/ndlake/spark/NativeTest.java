package ndlake.spark;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.util.Map;
import org.apache.spark.sql.types.StructType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

class NativeTest {
  @TempDir private Path folder;

  private static String failure(Executable call) {
    return assertThrows(LakeException.class, call).getMessage();
  }

  private String write(String columns) {
    Given given = new Given(folder.toString(), Map.of(), Map.of());
    StructType schema = StructType.fromDDL(columns);
    return Json.object("given", given.json(), "name", "x", "schema", schema)
        .put("mode", "append")
        .put("target", "path")
        .put("isRead", false)
        .toString();
  }

  @Test
  void anErrorIsAnExceptionThatShowsNoPartOfTheRequest() {
    assertFalse(failure(() -> Native.ask("{\"hunter2\": 1}")).contains("hunter2"));
    Given misspelt = new Given(folder.toString(), Map.of(), Map.of("brnach", "x"));
    assertTrue(failure(misspelt::pin).endsWith("did you mean branch?"));
  }

  @Test
  void aClosedTaskIsGone() {
    long task = Native.startSpool(write("i long, value long"));
    assertEquals(1, Metrics.openTasks());
    assertTrue(failure(() -> Native.push(task, new byte[11])).contains("cut off"));
    Native.close(task);
    Native.close(task);
    assertEquals(0, Metrics.openTasks());
    assertEquals("the task has been closed", failure(() -> Native.finish(task)));
  }

  @Test
  void aPanicIsAnException() {
    // The rows that this message names have no column for the values.
    long task = Native.startSpool(write("i long"));
    Native.push(task, ColumnBuffer.allocate(32).putLong(1).putLong(0).putLong(8).array());
    byte[][] messages = {Native.finish(task)};
    Native.close(task);
    assertTrue(
        failure(() -> Native.commit(write("i long, value long"), messages, null, 1))
            .contains("a bug"));
  }
}

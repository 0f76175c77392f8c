package ndlake.spark;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.spark.TaskContext;

/**
 * The native library, which the JAR holds. Any method may throw a {@link LakeException}. A task is
 * known by its number, until that is closed.
 */
final class Native {
  static {
    String machine = System.getProperty("os.arch").replace("amd64", "x86_64");
    String name = System.mapLibraryName("ndlake_spark");
    try (InputStream library = Native.class.getResourceAsStream(machine + "/" + name)) {
      if (library == null) {
        throw new UnsatisfiedLinkError(
            "this JAR of ndlake has no %s for %s; run spark/build on such a machine"
                .formatted(name, machine));
      }
      Path folder = Files.createTempDirectory("ndlake");
      Path file = folder.resolve(name);
      try {
        Files.copy(library, file);
        System.load(file.toString());
      } finally {
        Files.deleteIfExists(file);
        Files.delete(folder);
      }
    } catch (IOException failure) {
      throw new UncheckedIOException("ndlake cannot unpack its native library", failure);
    }
  }

  private Native() {}

  /** Answers one of the driver's requests. Both are JSON. */
  static native String ask(String request);

  /** Returns the plan of a read and then a part for each task, or nothing if there are no rows. */
  static native byte[][] planRead(String request);

  /** Starts a task that gives the batches of one part. */
  static native long startRead(String pin, byte[] plan, byte[] part);

  /** Starts a task that gives the results of a write's job for one input. */
  static native long startJob(String write, byte[] job, byte[] input);

  /** Starts a task that takes batches, and ends with a message for {@link #commit}. */
  static native long startSpool(String write);

  /** Starts a task that takes fragments, and ends with its report. */
  static native long startStore(String write, byte[] writing);

  /** Waits for a task's next bytes, or null. They begin in {@code spare} if that is long enough. */
  static native byte[] next(long task, byte[] spare);

  /** The numbers of a reading task, in the order of {@link Metrics#all}. */
  static native long[] counts(long task);

  static native void push(long task, byte[] bytes);

  static native byte[] finish(long task);

  /** Stops a task, and frees its memory. Files that it has not reported are deleted. */
  static native void close(long task);

  /** How many tasks have not been closed. */
  static native int openTasks();

  /** Stores the spooled rows as one version. It may call {@link Jobs#run}. */
  static native void commit(String write, byte[][] messages, Jobs jobs, int slots);

  /** Deletes the spooled rows of a write that has failed. */
  static native void discard(String write, byte[][] messages);

  /** A long native call asks this now and then, and fails once it is true. */
  static boolean mustStop() {
    TaskContext task = TaskContext.get();
    return Thread.currentThread().isInterrupted() || (task != null && task.isInterrupted());
  }
}

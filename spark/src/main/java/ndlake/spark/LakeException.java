package ndlake.spark;

/** A failure of ndlake. The message names its cause. */
public final class LakeException extends RuntimeException {
  LakeException(String message) {
    super(message);
  }
}

package qulymph.core

import java.nio.channels.FileChannel
import java.nio.file.Path

import static java.nio.file.StandardOpenOption.CREATE
import static java.nio.file.StandardOpenOption.READ
import static java.nio.file.StandardOpenOption.WRITE

/**
 * A file lock on a project: shared for QuPath windows and scripts, and exclusive for a batch.
 * The operating system releases it when its process exits, so it is never stale.
 */
class ProjectLock implements Closeable {
    /** A process has one lock per file, and closing any channel to that file would release it. */
    private static final Map<Path, ProjectLock> LOCKS_BY_FILE = [:]

    private final Path file
    private final FileChannel channel
    private int referenceCount = 1

    private ProjectLock(Path file, FileChannel channel) {
        this.file = file
        this.channel = channel
    }

    /** Locks the project in `directory` for a batch. Throws if it is locked or cannot be written. */
    static ProjectLock acquireExclusive(Path directory) {
        ProjectLock lock
        try {
            lock = tryAcquire(directory, false)
        } catch (IOException error) {
            throw new QulymphException("The project in $directory cannot be locked for writing ($error); check " +
                    'that the directory is writable, or copy the project to a local disk.')
        }
        if (lock == null) {
            throw new QulymphException("The project in $directory is open in QuPath, or another batch is writing " +
                    'it; close it there or wait for that batch, then run again.')
        }
        lock
    }

    /** Locks the project in `directory` for a window or a script. Throws if a batch has locked it. */
    static ProjectLock acquireShared(Path directory) {
        ProjectLock lock
        try {
            lock = tryAcquire(directory, true)
        } catch (IOException ignored) {
            return new ProjectLock(null, null) // A batch cannot write where locking fails, so no lock is needed.
        }
        if (lock == null) {
            throw new QulymphException(
                    "A qulymph batch is writing the project in $directory; open it again when the batch has finished.")
        }
        lock
    }

    /** Returns null if a conflicting lock exists. */
    private static ProjectLock tryAcquire(Path directory, boolean isShared) {
        synchronized (LOCKS_BY_FILE) {
            Path file = directory.toRealPath().resolve('.qulymph.lock')
            ProjectLock existingLock = LOCKS_BY_FILE.get(file)
            if (existingLock != null) {
                if (!isShared)
                    return null
                existingLock.referenceCount++
                return existingLock
            }
            FileChannel channel = FileChannel.open(file, CREATE, READ, WRITE)
            try {
                if (channel.tryLock(0, 1, isShared) != null)
                    LOCKS_BY_FILE.put(file, new ProjectLock(file, channel))
                return LOCKS_BY_FILE.get(file)
            } finally {
                if (!LOCKS_BY_FILE.containsKey(file))
                    channel.close()
            }
        }
    }

    /** Releases one reference, and the file lock with the last. */
    @Override
    void close() {
        synchronized (LOCKS_BY_FILE) {
            referenceCount--
            if (referenceCount == 0) {
                LOCKS_BY_FILE.remove(file)
                channel?.close()
            }
        }
    }
}

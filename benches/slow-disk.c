// Preloaded to make a disk slow: adds SYNC_DELAY_MS milliseconds to each fsync and fdatasync.
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int file) {
    const char *delay = getenv("SYNC_DELAY_MS");
    if (delay) usleep(atoi(delay) * 1000);
    return syscall(call, file);
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }

/* Preloaded, this makes every sync take 10 ms longer. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) { usleep(10000); return syscall(SYS_fsync, fd); }
int fdatasync(int fd) { usleep(10000); return syscall(SYS_fdatasync, fd); }

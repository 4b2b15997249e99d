/* A log of the work that is queued on the device, in order. inside/work.py adds the kernels, and timeline.py reads it. */
#include "emulator.h"
#include <pthread.h>
#include <stdarg.h>

static FILE *file;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Ends the last log. With a path, it starts another. */
void emulator_log_to(const char *path) {
    pthread_mutex_lock(&lock);
    if (file) fclose(file);
    file = path ? fopen(path, "w") : NULL;
    pthread_mutex_unlock(&lock);
}

void emulator_log(const char *format, ...) {
    if (!file) return;
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    if (file) vfprintf(file, format, arguments);
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

void emulator_log_line(const char *line) { emulator_log("%s\n", line); }

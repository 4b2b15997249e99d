/* What the parts of the emulated GPU share. Its settings are variables that machine.py sets. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_DEVICES 64
#define TEXT(name) (getenv("MEGARECIPES_EMULATOR_" name) ?: "")
#define NUMBER(name) atol(TEXT(name))

/* counters.py reads these, in this order. */
enum Counter {
    LAUNCHES, TRITON_LAUNCHES, PRODUCTS, COPIES, COLLECTIVES, WAITS, GRAPH_LAUNCHES, CUDNN_PLANS, WINDOWS, COUNTERS
};
extern long emulator_counters[COUNTERS];
static inline void tally(enum Counter which) { __atomic_add_fetch(&emulator_counters[which], 1, __ATOMIC_RELAXED); }

/* A pointer that differs from all others, for an object that has no state. */
static inline void *new_handle(void) { return calloc(1, 64); }

/* devices.c */
cudaError_t emulator_fail(cudaError_t error); /* makes it this thread's last error, and returns it */
cudaError_t emulator_use_device(void);        /* starts the context of this thread's device */
int emulator_device(void);
int emulator_binary_version(void);
int emulator_attribute(CUdevice_attribute which);

/* memory.c */
cudaError_t emulator_allocate(void **pointer, size_t size);
cudaError_t emulator_free(void *pointer);
bool emulator_is_on_device(const void *pointer);
bool emulator_moves(size_t size); /* whether a copy or a collective of so many bytes moves its data */

/* streams.c */
cudaError_t emulator_wait(void); /* counts a wait for the whole device */
#define STREAM(stream) ((uintptr_t)(stream) > (uintptr_t)cudaStreamPerThread ? (uintptr_t)(stream) : 0) /* in the log */

/* log.c */
void emulator_log(const char *format, ...) __attribute__((format(printf, 1, 2)));

// How the linear kernel reads weights.
//
// Weights are packed in panels of two vectors of output columns. The input axis is padded to a
// multiple of a format's GROUP, and a format says how to do three things with one group:
//   ROW_BYTES, pack_row   keep one row of activations
//   PANEL_BYTES           keep one panel of weights (see packing.py)
//   multiply              add the products of R rows and P panels to their sums
// BITS says about how many bits of an activation it keeps.
// Every sum takes its terms in input order, whatever R and P are. That is why a row's result does
// not depend on its batch.
#pragma once

#include "simd.h"

// How weights or KV are stored and multiplied. Format in packing.py must match this.
enum Format { FLOAT32, WIDENED_BFLOAT16, BFLOAT16, INT8, INT4, INT16 };

// A place in P panels, which prefetches as it moves. Prefetches come a few at a time, between
// products, since a burst of them fills the processor's queue of misses and stalls it.
template <int P>
struct Panels {
  const char* at;
  size_t apart;  // From one panel to the next of the P.
  const char* ahead;
  size_t pace;  // How far `ahead` moves for each cache line that `at` does.

  // Vector v of the 2 * P that lie `offset` bytes on.
  template <class V>
  INLINE V vector(int v, size_t offset = 0) const {
    return load<V>(at + v / 2 * apart + offset + v % 2 * sizeof(V));
  }

  template <int BYTES>
  INLINE void advance() {
    at += BYTES;
    UNROLL for (int done = 0; done < BYTES; done += 64) {
      UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(ahead + p * apart);
      ahead += BYTES < 64 ? pace * BYTES / 64 : pace;
    }
  }
};

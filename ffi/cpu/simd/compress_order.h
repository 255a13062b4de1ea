#pragma once

#include "cpu/simd/vector.h"

namespace jaxops {

// The shuffle of 16 bytes that moves the lanes whose bits are set to the front.
JAXOPS_INLINE Bytes CompressOrder(uint32_t bits) {
  static constexpr struct Orders {
    uint8_t of[16][16] = {};
    constexpr Orders() {
      for (int set = 0; set < 16; ++set) {
        for (int byte = 0, kept = 0; byte < 16; ++byte) {
          if ((set >> byte / 4) & 1) of[set][kept++] = byte;
        }
      }
    }
  } kOrders;
  return LoadBits<Bytes>(kOrders.of[bits]);
}

}  // namespace jaxops

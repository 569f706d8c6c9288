#pragma once

#include <deploycc/deploycc.h>

#include <sstream>

namespace deploycc {

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream out;
    out.imbue(std::locale::classic());  // The host's locale could group digits, and some messages hold commands.
    (out << ... << parts);
    return out.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
    throw Error(text(parts...));
}

template <class Items>
std::string joined(const Items& items) {
    std::string out;
    for (const auto& item : items) out += text(out.empty() ? "" : ", ", item);
    return out;
}

}  // namespace deploycc

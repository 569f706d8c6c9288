// Checked access to parsed JSON. It also keeps nlohmann's large header in one translation unit.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <initializer_list>
#include <limits>
#include <string_view>

#include "plans/fail.h"

namespace deploycc {

// What is wrong inside a file. Whoever knows which file it is adds that, and the cure.
struct Malformed : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A value and its place in the document. Every accessor throws Malformed, naming that place.
class Json {
public:
    static Json parse(std::string_view document);

    bool has(const char* key) const;  // Present and not null.
    Json operator[](const char* key) const;
    std::vector<std::pair<std::string, Json>> members() const;
    std::vector<Json> items(std::size_t least = 0, std::size_t most = std::numeric_limits<std::size_t>::max()) const;

    bool is_array() const;
    bool is_object() const;
    bool is_string() const;

    bool boolean() const;
    int integer(int least = 0, int most = std::numeric_limits<int>::max()) const;
    std::int64_t wide_integer(std::int64_t least, std::int64_t most = std::numeric_limits<std::int64_t>::max()) const;
    std::string string() const;

    // The enumerator at the position of this string among `names`.
    template <class Enum>
    Enum choice(std::initializer_list<const char*> names) const {
        return static_cast<Enum>(position_in(names));
    }

    [[noreturn]] void must(const std::string& rule) const;

private:
    Json(std::shared_ptr<const nlohmann::json> value, std::string place);
    Json child(const nlohmann::json& value, const std::string& step) const;
    int position_in(std::initializer_list<const char*> names) const;

    std::shared_ptr<const nlohmann::json> value_;  // Shares ownership of the whole document.
    std::string place_;
};

}  // namespace deploycc

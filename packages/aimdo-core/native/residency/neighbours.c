#include "residency/neighbours.h"

#include <stdio.h>

#include "residency/page_table.h"

#define ENTRY_COUNT 64
/* A process that holds anything polls four times a second. */
#define VACANT_AFTER_NS 3000000000ULL
#define IDLE_AFTER_NS 5000000000ULL
/* Keeps sums of whatever is in the table from overflowing. */
#define MAX_FIGURE (1ULL << 48U)

/* Other releases read this too, so a new layout needs a new name: see neighbours.py. */
typedef struct entry {
    _Atomic uint64_t owner, seen_at_ns;
    _Atomic uint64_t held_bytes, free_bytes, lacking_bytes;
    _Atomic uint64_t urgent_bytes; /* that its owner is waiting for */
} entry;

typedef struct shared_table {
    entry *entries, *own;
    uint64_t owner, active_at_ns;
} shared_table;

typedef struct totals {
    uint64_t count, held_bytes, urgent_bytes, least_free_bytes;
    uint64_t lacking_count, lacking_held_bytes;
} totals;

static shared_table by_ordinal[MAX_DEVICES];

static uint64_t figure(const _Atomic uint64_t *shared) { return least(*shared, MAX_FIGURE); }

static bool is_taken(const entry *place) {
    uint64_t seen_at_ns = place->seen_at_ns;
    return os_now_ns() - seen_at_ns < VACANT_AFTER_NS;
}

static bool is_neighbour(const shared_table *self, const entry *place) {
    return place != self->own && place->owner && is_taken(place);
}

/* An entry is lost by staying away too long. */
static bool claim_entry(shared_table *self) {
    if (!self->entries) return false;
    if (self->own && self->own->owner != self->owner) self->own = NULL;
    for (entry *place = self->entries; !self->own && place < self->entries + ENTRY_COUNT; place++) {
        uint64_t last = place->owner;
        if (is_taken(place) || !atomic_compare_exchange_strong(&place->owner, &last, self->owner))
            continue;
        place->held_bytes = place->lacking_bytes = place->urgent_bytes = 0;
        self->own = place;
    }
    if (self->own) self->own->seen_at_ns = os_now_ns();
    return self->own != NULL;
}

static totals sum_neighbours(const shared_table *self) {
    totals found = {.least_free_bytes = UINT64_MAX};
    for (const entry *place = self->entries; place < self->entries + ENTRY_COUNT; place++) {
        if (!is_neighbour(self, place)) continue;
        uint64_t held = figure(&place->held_bytes);
        found.count++;
        found.held_bytes += held;
        found.urgent_bytes += figure(&place->urgent_bytes);
        if (held) found.least_free_bytes = least(found.least_free_bytes, place->free_bytes);
        if (!place->lacking_bytes) continue;
        found.lacking_count++;
        found.lacking_held_bytes += held;
    }
    return found;
}

static entry *find_table(int ordinal, const char *name) {
    os_adapter_id id = {0};
    char located[128];
    if (driver.locate) {
        if (driver.locate(ordinal, &id) != DRIVER_OK) return NULL;
        (void)snprintf(located, sizeof located, "%s-%s", name, id.pci_bus_id);
        name = located;
    }
    return os_share_memory(name, ENTRY_COUNT * sizeof(entry));
}

void aimdo_neighbours_join(int ordinal, const char *name, uint64_t context_bytes) {
    if (ordinal < 0 || ordinal >= MAX_DEVICES || device_find(ordinal)) return;
    shared_table *self = &by_ordinal[ordinal];
    if (!self->entries) {
        self->entries = find_table(ordinal, name);
        self->owner = ((os_now_ns() ^ (uintptr_t)self) * GOLDEN_RATIO) | 1U;
    }
    for (uint64_t began = os_now_ns(); os_now_ns() - began < NEIGHBOURS_PATIENCE_NS;
         os_sleep_ns(NEIGHBOURS_NAP_NS)) {
        if (!claim_entry(self) || sum_neighbours(self).least_free_bytes >= context_bytes) return;
        self->own->urgent_bytes = context_bytes; /* until the device is first measured */
    }
}

static uint64_t lacking_bytes(const aimdo_device *device) {
    uint64_t bytes = 0;
    uint64_t now = os_now_ns();
    for (const aimdo_vbar *vbar = device->top; vbar; vbar = vbar->below) {
        if (vbar->wanted_pages > vbar->resident_count && now - vbar->refused_at_ns < IDLE_AFTER_NS)
            bytes += (vbar->wanted_pages - vbar->resident_count) * vbar->page_bytes;
    }
    int64_t allowed = budget_under_limit_bytes(&device->budget);
    return allowed > 0 ? least(bytes, (uint64_t)allowed) : 0;
}

static uint64_t fair_claims(const shared_table *self, const budget *ours, totals others) {
    int64_t within_reach =
        (int64_t)ours->held_bytes + ours->free_bytes - (int64_t)ours->headroom_bytes;
    if (!others.lacking_count || within_reach <= 0) return 0;
    bool active = os_now_ns() - self->active_at_ns < IDLE_AFTER_NS;
    uint64_t share =
        ((uint64_t)within_reach + others.lacking_held_bytes) / (others.lacking_count + active);
    uint64_t claims = 0;
    for (const entry *place = self->entries; place < self->entries + ENTRY_COUNT; place++) {
        if (is_neighbour(self, place))
            claims += least(place->lacking_bytes, share - least(share, place->held_bytes));
    }
    return least(claims,
                 (uint64_t)within_reach - least((uint64_t)within_reach, active ? share : 0));
}

void neighbours_note_held(const aimdo_device *device) {
    shared_table *self = &by_ordinal[device->hardware.ordinal];
    if (!claim_entry(self)) return;
    const budget *ours = &device->budget;
    self->own->held_bytes = ours->held_bytes;
    self->own->free_bytes = ours->free_bytes > 0 ? (uint64_t)ours->free_bytes : 0;
}

uint64_t neighbours_consult(aimdo_device *device) {
    shared_table *self = &by_ordinal[device->hardware.ordinal];
    neighbours_note_held(device);
    if (!self->own) return 0;
    if (device->faulted) self->active_at_ns = os_now_ns();
    device->faulted = false;
    totals others = sum_neighbours(self);
    self->own->urgent_bytes = device->budget.awaited_bytes;
    self->own->lacking_bytes = others.count ? lacking_bytes(device) : 0;
    return fair_claims(self, &device->budget, others) + others.urgent_bytes;
}

bool neighbours_joined(const aimdo_device *device) {
    return by_ordinal[device->hardware.ordinal].entries != NULL;
}

uint64_t neighbours_held_bytes(const aimdo_device *device) {
    return sum_neighbours(&by_ordinal[device->hardware.ordinal]).held_bytes;
}

//! The manual. It is the folder `docs` of the repository, shown here as modules.
//!
//! Start with the [Stripe tutorial](stripe), or with [choosing] one of the three ways to use the
//! crate.

/// The files link to each other by labels such as `[Handlers]`, which they define as file names.
/// The first definition of a label counts, so these point the same labels at the modules.
macro_rules! pages {
    ($($(#[$attribute:meta])* $page:ident = $label:literal,)+) => {
        macro_rules! links {
            () => { concat!($("[", $label, "]: crate::manual::", stringify!($page), "\n",)+) };
        }
        $(
            $(#[$attribute])*
            #[doc = concat!(links!(), "\n", include_str!(concat!("../docs/", stringify!($page), ".md")))]
            pub mod $page {}
        )+
    };
}

pages! {
    stripe = "Stripe tutorial",
    choosing = "Choosing",
    handlers = "Handlers",
    // Its snippets need other database drivers, so the package in `tests/drivers` compiles them.
    #[cfg(not(doctest))]
    drivers = "Other drivers",
    tenants = "Tenants and lanes",
    providers = "Providers",
    secrets = "Secrets and keys",
    senders = "Other senders",
    testing = "Testing",
    deploying = "Deploying",
    stores = "Stores",
    monitoring = "Monitoring",
    operations = "Incidents",
    guarantees = "Guarantees",
    security = "Security",
    performance = "Performance",
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

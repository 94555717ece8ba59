//! The command line, and its help.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::{ArgGroup, Args, Parser, Subcommand};
use tower_webhook::inbox::Status;

use crate::settings::{DatabaseFrom, ProviderFrom, SecretsFrom, filled};
use crate::times::{duration, moment, time};

/// Send, verify and look after webhooks.
#[derive(Parser)]
#[command(
    name = "tower-webhook",
    version,
    after_help = "\
Secrets come from WEBHOOK_SECRETS and the store from DATABASE_URL.
The exit code is 0 for yes, 1 for no, and 2 for a wrong call.

Examples:
  export WEBHOOK_SECRETS=$(tower-webhook secret)
  tower-webhook send --provider standard http://127.0.0.1:4242/webhooks/payments event.json
  tower-webhook verify --provider stripe request.txt
  tower-webhook events list --status dead"
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Print a new whsec_ secret
    Secret,
    /// Sign a body and send it; succeed on 2xx
    #[command(after_help = "\
Examples:
  tower-webhook send --provider standard --id msg_1 http://127.0.0.1:4242/webhooks/payments event.json
  echo '{}' | tower-webhook send --provider github --type push --twice http://127.0.0.1:3000/hook")]
    Send(Send),
    /// Check a captured HTTP request, and say why its signature does not match
    #[command(after_help = "\
Examples:
  tower-webhook verify --provider stripe --at 2026-03-01T12:00:00Z request.txt
  tower-webhook verify --provider twilio --url https://hooks.example.com/sms request.txt
  tower-webhook verify --provider paypal --set webhook_id=8PT597110X687430L request.txt")]
    Verify(Verify),
    /// Receive requests on 127.0.0.1, and print each one's event or why it was refused
    #[command(after_help = "\
Point a tunnel or `stripe listen --forward-to` at it. It answers as an inbox would, but keeps no
event, so do not point live traffic at it.

Example:
  tower-webhook listen --provider stripe --save requests")]
    Listen(Listen),
    /// Look into the inbox, and act on its events
    #[command(after_help = "\
Examples:
  tower-webhook events list --status dead --since 2h
  tower-webhook events show evt_123 --body
  tower-webhook events causes
  tower-webhook events replay --status dead --type invoice.paid
  tower-webhook events erase --containing ada@example.com
  ssh prod tower-webhook events export evt_123 | tower-webhook events import -")]
    Events(Events),
    /// Ask a provider to send failed deliveries again
    #[command(subcommand)]
    Redeliver(Redeliver),
    /// Print a completion script
    #[command(after_help = "Example:\n  source <(tower-webhook completions bash)")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct Send {
    #[command(flatten)]
    pub(crate) provider: ProviderFrom,
    /// The event's id [default: the body's, or a new one]
    #[arg(long)]
    pub(crate) id: Option<String>,
    /// The event's type, written where the provider puts it
    #[arg(long = "type", value_name = "TYPE")]
    pub(crate) event_type: Option<String>,
    /// Another header, as 'Name: value'
    #[arg(long, short = 'H')]
    pub(crate) header: Vec<String>,
    /// Send the same delivery a second time
    #[arg(long)]
    pub(crate) twice: bool,
    /// Sign with a timestamp this old, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) age: Option<Duration>,
    /// Add a space to the body after signing
    #[arg(long)]
    pub(crate) tamper: bool,
    /// Print a curl command instead of sending
    #[arg(long)]
    pub(crate) curl: bool,
    #[command(flatten)]
    pub(crate) secrets: SecretsFrom,
    /// Where to send it
    pub(crate) url: String,
    /// The body, sent byte for byte [default: standard input]
    pub(crate) file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Verify {
    #[command(flatten)]
    pub(crate) provider: ProviderFrom,
    /// When it arrived, as Unix seconds or RFC 3339 [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub(crate) at: Option<SystemTime>,
    /// The URL that the sender called [default: https://, the Host and the path]
    #[arg(long)]
    pub(crate) url: Option<String>,
    /// Fetch no keys
    #[arg(long)]
    pub(crate) offline: bool,
    /// Take FILE as what URL serves, and fetch nothing; may be repeated
    #[arg(long, num_args = 2, value_names = ["URL", "FILE"])]
    pub(crate) fetched: Vec<String>,
    #[command(flatten)]
    pub(crate) secrets: SecretsFrom,
    /// The raw request: its first line, headers, an empty line and the body. Use - for standard
    /// input
    pub(crate) file: PathBuf,
}

#[derive(Args)]
pub(crate) struct Listen {
    #[command(flatten)]
    pub(crate) provider: ProviderFrom,
    /// The port; 0 picks a free one
    #[arg(long, default_value_t = 4343)]
    pub(crate) port: u16,
    /// Save each raw request in this folder, as a file that `verify` reads
    #[arg(long, value_name = "FOLDER")]
    pub(crate) save: Option<PathBuf>,
    /// The URL that the sender calls [default: https://, the Host and the path]
    #[arg(long)]
    pub(crate) url: Option<String>,
    #[command(flatten)]
    pub(crate) secrets: SecretsFrom,
}

#[derive(Args)]
pub(crate) struct Events {
    #[command(subcommand)]
    pub(crate) command: EventsCommand,
    /// Only this endpoint, which is the name given to Inbox::new
    #[arg(long, global = true, value_name = "NAME", value_parser = filled)]
    pub(crate) endpoint: Option<String>,
    #[command(flatten)]
    pub(crate) database: DatabaseFrom,
}

#[derive(Subcommand)]
pub(crate) enum EventsCommand {
    /// List events, newest first
    List {
        #[command(flatten)]
        filter: Filters,
        /// At most this many [default: 50 in a table, and all with --json]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
        /// Show the page of events that are older than this event number
        #[arg(long, value_name = "NUMBER")]
        before: Option<i64>,
        /// Show the page of events that are newer than this event number
        #[arg(long, value_name = "NUMBER")]
        after: Option<i64>,
    },
    /// Show an event's timeline, attempts and errors
    Show {
        /// The provider's id, or your business key
        id: String,
        /// Take ID for the store's number, where an id is not unique
        #[arg(long)]
        number: bool,
        /// Also show the stored headers and the body, with control characters escaped
        #[arg(long)]
        body: bool,
        /// Write only the body, byte for byte, to a file or a pipe
        #[arg(long, conflicts_with = "body")]
        raw: bool,
    },
    /// Count events by status and unhandled events by type, and show which endpoints are paused
    Stats,
    /// Count dead events by the cause of their error
    Causes(Filters),
    /// Run failed, dead, discarded or unhandled events again
    Replay {
        #[command(flatten)]
        change: Change,
        /// Also replay events that have succeeded before, whose effects then happen again
        #[arg(long)]
        force: bool,
    },
    /// Give up on received, failed or dead events
    Discard(Change),
    /// Erase the bodies, headers and errors of events and their follow-ups; needs --yes
    Erase(Change),
    /// Stop all workers of --endpoint from starting events; deliveries are still stored
    Pause,
    /// End the pause of --endpoint
    Resume,
    /// Apply the retention to processed and discarded events, as running workers do by themselves
    Prune(Prune),
    /// Show the recorded retention, and any shorter one that a running worker asks for
    Retention {
        /// Let the shorter retention of --endpoint apply now, and not after a day
        #[arg(long)]
        confirm: bool,
    },
    /// Print events with their headers and bodies, for `events import` into another store
    Export(Selection),
    /// Store exported events, or events that you fetched from the provider
    Import(ImportFile),
}

#[derive(Args)]
pub(crate) struct Prune {
    /// Prune the bodies of events that finished longer ago than this [default: the recorded
    /// retention]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) bodies: Option<Duration>,
    /// Prune whole events after this long; a repeat then counts as new [default: the recorded
    /// retention]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(crate) keys: Option<Duration>,
    /// Say how much would be pruned, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Args)]
pub(crate) struct ImportFile {
    /// The provider that you fetched the events from. Leave it out for exported events
    #[arg(long, value_name = "NAME")]
    pub(crate) provider: Option<String>,
    /// A setting of the provider's, such as webhook_id=… for paypal; repeat it for a list
    #[arg(long, value_name = "NAME=VALUE", requires = "provider")]
    pub(crate) set: Vec<String>,
    /// The tenant that their deliveries would have had
    #[arg(long, requires = "provider")]
    pub(crate) tenant: Option<String>,
    /// Import even if the application has a key, one_at_a_time, lane or event_types, and skip those
    #[arg(long, requires = "provider")]
    pub(crate) without_rules: bool,
    /// JSON lines, a JSON array, or pages of Stripe's list of events. Use - for standard input
    pub(crate) file: PathBuf,
}

#[derive(Args)]
#[group(id = "filters", multiple = true)]
pub(crate) struct Filters {
    /// received, processing, processed, failed, dead or discarded
    #[arg(long)]
    pub(crate) status: Option<Status>,
    /// Only events that no worker had a handler for, and that can still be replayed
    #[arg(long)]
    pub(crate) unhandled: bool,
    /// Only this event type
    #[arg(long = "type", value_name = "TYPE", value_parser = whole_type)]
    pub(crate) event_type: Option<String>,
    /// Only this tenant
    #[arg(long, value_parser = filled)]
    pub(crate) tenant: Option<String>,
    /// Received since this long ago, such as 2h, or since a date or time in UTC
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    pub(crate) since: Option<SystemTime>,
    /// Received before this, given as for --since. A date means the start of that day
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    pub(crate) until: Option<SystemTime>,
    /// Not changed by a worker or an operator since this, given as for --since
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    pub(crate) unchanged_since: Option<SystemTime>,
    /// With this text in the body, in upper or lower case. It reads every body, so it can be slow
    #[arg(long, value_name = "TEXT", value_parser = filled)]
    pub(crate) containing: Option<String>,
    /// Dead for this cause, as `events causes` shows it, or with exactly this error
    #[arg(long, value_name = "TEXT", value_parser = filled)]
    pub(crate) cause: Option<String>,
}

#[derive(Args)]
pub(crate) struct Selection {
    /// The providers' ids, or your business keys. With none, the filters select
    #[arg(value_name = "ID", conflicts_with = "filters")]
    pub(crate) ids: Vec<String>,
    /// Take the IDs for the store's numbers, where an id is not unique
    #[arg(long, requires = "ids")]
    pub(crate) number: bool,
    #[command(flatten)]
    pub(crate) filter: Filters,
}

#[derive(Args)]
pub(crate) struct Change {
    #[command(flatten)]
    pub(crate) selection: Selection,
    /// Say what would change, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Go ahead. Without it, erase changes nothing, and in a terminal the others ask first
    #[arg(long, short)]
    pub(crate) yes: bool,
}

#[derive(Subcommand)]
pub(crate) enum Redeliver {
    /// Ask GitHub again for each delivery that has had no successful attempt
    #[command(after_help = "\
The token comes from GITHUB_TOKEN, and needs write access to webhooks. For an app it is the
app's JWT, or give --app-id and --app-key-file to have one made. No state is kept, and a
redelivery keeps its id, so it is safe to run from cron.

Examples:
  tower-webhook redeliver github --repo octo/site --hook 12345 --dry-run
  tower-webhook redeliver github --app --app-id 678 --app-key-file key.pem")]
    Github(Github),
}

#[derive(Args)]
#[command(group = ArgGroup::new("owner").required(true).args(["repo", "org", "app"]))]
pub(crate) struct Github {
    /// The repository that has the hook
    #[arg(long, value_name = "OWNER/NAME", requires = "hook")]
    pub(crate) repo: Option<String>,
    /// The organisation that has the hook
    #[arg(long, value_name = "NAME", requires = "hook")]
    pub(crate) org: Option<String>,
    /// The hook is a GitHub App's
    #[arg(long, conflicts_with = "hook")]
    pub(crate) app: bool,
    /// The hook's id, from its settings page or X-GitHub-Hook-ID
    #[arg(long, value_name = "ID")]
    pub(crate) hook: Option<u64>,
    /// The app's id or client id
    #[arg(long, value_name = "ID", requires_all = ["app", "app_key_file"])]
    pub(crate) app_id: Option<String>,
    /// The app's private key, as GitHub's PEM file
    #[arg(long, value_name = "FILE", requires = "app_id")]
    pub(crate) app_key_file: Option<PathBuf>,
    /// The variable that holds the token
    #[arg(long, value_name = "VARIABLE", default_value = "GITHUB_TOKEN")]
    pub(crate) token_env: String,
    /// How far back to look. GitHub redelivers for 3 days, and Enterprise Server for 7
    #[arg(long, value_name = "WHEN", value_parser = moment, default_value = "3d")]
    pub(crate) since: SystemTime,
    /// The API's address
    #[arg(
        long,
        value_name = "URL",
        env = "GITHUB_API_URL",
        default_value = "https://api.github.com"
    )]
    pub(crate) api_url: String,
    /// Give up if a rate limit asks for a longer wait
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m")]
    pub(crate) max_wait: Duration,
    /// List what would be asked for, and ask for nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

/// Handlers take patterns, so a pattern here must not look like a search that found nothing.
fn whole_type(text: &str) -> Result<String, String> {
    if text.trim().ends_with('*') {
        return Err("give a whole type, because this filter does not take a pattern".into());
    }
    Ok(filled(text)?)
}

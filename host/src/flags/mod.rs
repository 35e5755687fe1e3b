//! The sidecar's command line: the stock sidecars' flags, in Go's spellings, and a few of Sutler's own.

mod gates;
pub mod go;
mod roles;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, builder::RangedU64ValueParser};
pub use gates::Gates;
pub use roles::{AttacherFlags, OwnFlags, ProvisionerFlags};

use crate::{
    lease::{Role, Timing},
    objects::Map,
    queue::Backoff,
};

/// Accepted, because some stock release takes them, and ignored.
const INERT_SWITCHES: &str = "automaxprocs enable-pprof log-text-split-stream log-json-split-stream logtostderr \
    alsologtostderr add_dir_header skip_headers skip_log_headers one_output legacy_stderr_threshold_behavior";
const INERT_VALUES: &str = "resync max-grpc-log-length vmodule log-flush-frequency log-text-info-buffer-size \
    log-json-info-buffer-size stderrthreshold alsologtostderrthreshold log_dir log_file log_file_max_size log_backtrace_at \
    connection-timeout provisioner leader-election-type leader-election-identity provisioning-retry-count \
    deletion-retry-count";

/// A Kubernetes CSI provisioner and attacher, with naming and provisioning policy in WebAssembly.
///
/// With no command, Sutler is the sidecar. It takes the flags of csi-provisioner and csi-attacher.
#[derive(Debug, Parser)]
#[command(name = "sutler", version, args_override_self = true, args_conflicts_with_subcommands = true)]
pub struct Flags {
    #[command(flatten, next_help_heading = "Sutler's own flags")]
    pub own: OwnFlags,
    #[command(flatten, next_help_heading = "Both roles")]
    pub common: CommonFlags,
    #[command(flatten, next_help_heading = "Leader election")]
    pub election: ElectionFlags,
    #[command(flatten, next_help_heading = "Provisioner")]
    pub provisioner: ProvisionerFlags,
    #[command(flatten, next_help_heading = "Attacher")]
    pub attacher: AttacherFlags,
    /// Go's flag parsers pass over these.
    #[arg(hide = true)]
    pub words: Vec<String>,
    #[arg(skip)]
    pub ignored: Vec<&'static str>,
}

#[derive(Debug, Args)]
pub struct CommonFlags {
    /// The driver's socket: /path or unix:///path
    #[arg(long, default_value = "/run/csi/socket", value_name = "SOCKET", value_parser = socket)]
    pub csi_address: PathBuf,
    /// Without one, the pod's service account is used. For the provisioner, $KUBECONFIG beats it
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE")]
    pub kubeconfig: String,
    /// The API server's URL, in place of the kubeconfig's
    #[arg(long, default_value = "", hide_default_value = true, value_name = "URL")]
    pub master: String,
    /// Requests a second to the API server [default: no limit]
    #[arg(long, default_value_t = 0., hide_default_value = true, allow_negative_numbers = true, value_name = "RATE")]
    pub kube_api_qps: f64,
    /// Requests that may run ahead of that rate
    #[arg(long, default_value_t = 10, value_name = "N")]
    pub kube_api_burst: u32,
    /// Deadline of each call to the driver [default: 10s, for the attacher 15s]
    #[arg(long, value_parser = go::positive_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// Calls to the driver at once, for each operation [default: 100, for the attacher 10]
    #[arg(long, value_parser = workers(), value_name = "N")]
    worker_threads: Option<usize>,
    /// The first delay after a failure; it doubles with each
    #[arg(long, default_value = "1s", value_parser = go::positive_duration, value_name = "TIME")]
    retry_interval_start: Duration,
    /// The longest delay after a failure
    #[arg(long, default_value = "5m", value_parser = go::positive_duration, value_name = "TIME")]
    retry_interval_max: Duration,
    /// Name=true,Other=false
    #[arg(long, value_delimiter = ',', value_parser = gates::setting, value_name = "GATES")]
    feature_gates: Vec<gates::Setting>,
    /// Where to serve metrics, /healthz/leader-election and /readyz, such as :8080
    #[arg(long, default_value = "", hide_default_value = true, value_name = "ADDRESS")]
    http_endpoint: String,
    /// Deprecated name of --http-endpoint
    #[arg(long, default_value = "", hide_default_value = true, value_name = "ADDRESS")]
    metrics_address: String,
    /// The path of the metrics
    #[arg(long, default_value = "/metrics", value_name = "PATH")]
    pub metrics_path: String,
    /// Verbosity: 4 logs each volume's steps, 5 each call to the driver
    #[arg(long = "v", default_value_t = 0, value_name = "LEVEL")]
    pub verbosity: u32,
    /// The format of the log
    #[arg(long, default_value = "text", value_parser = ["text", "json"], value_name = "FORMAT")]
    pub logging_format: String,
}

#[derive(Debug, Args)]
pub struct ElectionFlags {
    /// Act in a role only while holding its Lease
    #[arg(long, alias = "enable-leader-election")]
    pub leader_election: bool,
    /// Where the Leases and the journal are [default: $POD_NAMESPACE, or the pod's own]
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAMESPACE")]
    leader_election_namespace: String,
    /// Silence after which a standby takes over
    #[arg(long, default_value = "15s", value_parser = go::duration, value_name = "TIME")]
    leader_election_lease_duration: Duration,
    /// How long a leader acts without a renewal
    #[arg(long, default_value = "10s", value_parser = go::duration, value_name = "TIME")]
    leader_election_renew_deadline: Duration,
    /// The longest gap between renewals
    #[arg(long, default_value = "5s", value_parser = go::duration, value_name = "TIME")]
    leader_election_retry_period: Duration,
    /// Labels for the Lease: key:value,key:value
    #[arg(long, value_delimiter = ',', value_parser = label, value_name = "LABELS")]
    leader_election_labels: Vec<(String, String)>,
}

/// The settings that each role has its own of.
pub struct Work {
    pub deadline: Duration,
    pub workers: usize,
}

fn workers() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1_000_000)
}

fn socket(address: &str) -> Result<PathBuf, &'static str> {
    let path =
        PathBuf::from(address.strip_prefix("unix:").map_or(address, |url| url.strip_prefix("//").unwrap_or(url)));
    if path.is_absolute() || address.starts_with("unix:") && !address.starts_with("unix://") {
        Ok(path)
    } else {
        Err("use the absolute path of a Unix socket")
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once(':').filter(|(_, value)| !value.contains(':')).ok_or("write a label as key:value")?;
    Ok((key.trim().into(), value.trim().into()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Flags {
    /// The whole command line of the sidecar.
    pub fn definition() -> clap::Command {
        let inert = |name| Arg::new(name).long(name).hide(true);
        let listed = format!("Accepted and ignored: {INERT_SWITCHES} {INERT_VALUES}").replace(' ', " --");
        Self::command()
            .args(INERT_SWITCHES.split(' ').map(|name| inert(name).action(ArgAction::SetTrue)))
            .args(INERT_VALUES.split(' ').map(|name| inert(name).allow_negative_numbers(true)))
            .mut_args(go::switch)
            .after_long_help(listed.replacen(" --", " ", 2))
    }

    /// `program` is the name that the binary was called by.
    pub fn from_matches(matches: &ArgMatches, program: &OsString) -> Result<Self> {
        let mut flags = Self::from_arg_matches(matches)?;
        let is_given = |name: &&str| matches.value_source(name) == Some(clap::parser::ValueSource::CommandLine);
        flags.ignored = INERT_SWITCHES.split(' ').chain(INERT_VALUES.split(' ')).filter(is_given).collect();
        if flags.own.roles.is_empty() {
            let is_attacher = std::path::Path::new(program).file_name().is_some_and(|name| name == "csi-attacher");
            flags.own.roles.push(if is_attacher { Role::Attacher } else { Role::Provisioner });
        }
        if flags.plays(Role::Provisioner) {
            flags.common.kubeconfig = variable("KUBECONFIG").unwrap_or(flags.common.kubeconfig);
            flags.provisioner.read_environment()?;
        } else {
            flags.provisioner.node_deployment = false;
        }
        let common = &flags.common;
        ensure!(
            common.http_endpoint.is_empty() || common.metrics_address.is_empty(),
            "set --http-endpoint or --metrics-address, not both"
        );
        if flags.election.leader_election {
            flags.timing().validate()?;
        }
        Ok(flags)
    }

    pub fn plays(&self, role: Role) -> bool {
        self.own.roles.contains(&role)
    }

    pub fn work(&self, role: Role) -> Work {
        let (deadline, workers) = (self.common.timeout, self.common.worker_threads);
        match role {
            Role::Provisioner => {
                Work { deadline: deadline.unwrap_or(Duration::from_secs(10)), workers: workers.unwrap_or(100) }
            }
            Role::Attacher => Work {
                deadline: self.own.attacher_deadline.or(deadline).unwrap_or(Duration::from_secs(15)),
                workers: self.own.attacher_workers.or(workers).unwrap_or(10),
            },
        }
    }

    pub fn attacher_fs_type(&self) -> &str {
        self.own.attacher_fstype.as_ref().unwrap_or(&self.provisioner.plan.default_fstype)
    }

    pub fn backoff(&self) -> Backoff {
        Backoff { start: self.common.retry_interval_start, max: self.common.retry_interval_max }
    }

    pub fn gates(&self) -> Gates {
        Gates::new(&self.common.feature_gates)
    }

    pub fn http_address(&self) -> Option<&str> {
        [&self.common.http_endpoint, &self.common.metrics_address]
            .into_iter()
            .map(String::as_str)
            .find(|a| !a.is_empty())
    }

    pub fn timing(&self) -> Timing {
        Timing {
            lease_duration: self.election.leader_election_lease_duration,
            renew_deadline: self.election.leader_election_renew_deadline,
            retry_period: self.election.leader_election_retry_period,
        }
    }

    pub fn lease_labels(&self) -> Map {
        self.election.leader_election_labels.iter().cloned().collect()
    }

    pub fn lease_namespace(&self) -> String {
        let given = Some(self.election.leader_election_namespace.clone()).filter(|namespace| !namespace.is_empty());
        given.or_else(pod_namespace).unwrap_or_else(|| "default".into())
    }
}

pub fn pod_namespace() -> Option<String> {
    let mounted = || std::fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/namespace").ok();
    variable("POD_NAMESPACE").or_else(mounted).map(|namespace| namespace.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Flags> {
        let arguments: Vec<OsString> = line.split(' ').map(|argument| go::normalize(argument.into())).collect();
        Flags::from_matches(&Flags::definition().try_get_matches_from(&arguments)?, &arguments[0])
    }

    #[test]
    fn go_spellings_mean_what_they_do_in_go() {
        let flags = parse(
            "sutler -v5 -timeout 2m30s --leader-election false --immediate-topology=F --volume-name-uuid-length -1 \
             -csi-address=unix:///csi/csi.sock --worker-threads=3 --worker-threads=4 --logtostderr --resync 1h \
             --feature-gates=Topology=false,HonorPVReclaimPolicy=true --feature-gates=AllAlpha=true",
        )
        .unwrap();
        assert_eq!((flags.common.verbosity, flags.common.csi_address.to_str()), (5, Some("/csi/csi.sock")));
        assert!(flags.election.leader_election && !flags.provisioner.topology.immediate_topology);
        let work = flags.work(Role::Provisioner);
        assert_eq!(
            (work.deadline.as_secs(), work.workers, &flags.ignored[..]),
            (150, 4, &["logtostderr", "resync"][..])
        );
        assert!(!flags.gates().topology && flags.gates().cross_namespace_sources);
    }

    #[test]
    fn each_role_has_its_own_defaults_and_overrides() {
        let work =
            |line, role| parse(line).map(|flags| flags.work(role)).map(|w| (w.deadline.as_secs(), w.workers)).unwrap();
        assert_eq!([work("sutler", Role::Provisioner), work("sutler", Role::Attacher)], [(10, 100), (15, 10)]);
        let line = "sutler --timeout=1m --worker-threads=7 --attacher-deadline=2m";
        assert_eq!([work(line, Role::Provisioner), work(line, Role::Attacher)], [(60, 7), (120, 7)]);
        assert_eq!(parse("/bin/csi-attacher").unwrap().own.roles, [Role::Attacher]);
    }

    #[test]
    fn mistakes_are_named() {
        for (line, expected) in [
            ("sutler --leader-elction", "--leader-election"),
            ("sutler --feature-gates=Topolgy=true", "unknown gate Topolgy"),
            ("sutler --csi-address=localhost:1", "Unix socket"),
            ("sutler --worker-threads=0", "not in 1.."),
            ("sutler --leader-election-labels=a=b", "key:value"),
            ("sutler --leader-election --leader-election-renew-deadline=20s", "lease duration > renew deadline"),
            ("sutler --http-endpoint=:1 --metrics-address=:2", "not both"),
            ("sutler --policy-dir=a --policy-configmap=b", "cannot be used with"),
        ] {
            let error = parse(line).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn our_own_flags_are_variables_too_and_never_say_timeout() {
        let definition = Flags::definition();
        let own: Vec<_> =
            definition.get_arguments().filter(|a| a.get_help_heading() == Some("Sutler's own flags")).collect();
        assert!(own.len() > 3);
        for flag in own {
            let name = flag.get_long().unwrap();
            assert_eq!(flag.get_env().unwrap(), &*format!("SUTLER_{}", name.to_uppercase().replace('-', "_")));
            assert!(!name.contains("-timeout"));
        }
    }
}

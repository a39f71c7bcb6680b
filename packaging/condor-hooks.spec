# For EL9, with EPEL and HTCondor's repository. Its source is the wheel, since EL9's setuptools is
# too old to build one:
#
#   python3 -m pip wheel --no-deps --wheel-dir dist .
#   rpmbuild -bb --define "_sourcedir $PWD/dist" packaging/condor-hooks.spec

%{!?python3: %global python3 /usr/bin/python3}
%global config_dir %{_sysconfdir}/condor/config.d
%global ce_config_dir %{_sysconfdir}/condor-ce/config.d

# The requirements are listed below, since HTCondor's bindings come from its own package.
%{?python_disable_dependency_generator}
# This would rewrite the scripts' first lines, and `condor-hooks install` would take that for a site's edit.
%undefine __brp_mangle_shebangs

Name:           condor-hooks
Version:        0.2.0
Release:        1%{?dist}
Summary:        HTCondor extensions that turn supercomputer nodes into ordinary slots
License:        Apache-2.0
Source0:        condor_hooks-%{version}-py3-none-any.whl
BuildArch:      noarch
BuildRequires:  python3-devel
BuildRequires:  python3-pip
Requires:       condor >= 23.9
Requires:       python3-condor >= 23.9
Requires:       python3-jinja2 >= 2.11
Requires:       python3-prometheus_client >= 0.9
Requires:       python3-pyotp >= 2.6
Requires:       python3-requests >= 2.25
Suggests:       python3-matplotlib

%description
The command condor-hooks and the programs that HTCondor runs. This package
configures nothing: each role's drop-ins are in a package of its own.

%package bridge
Summary:        Makes slots of a supercomputer's nodes
Requires:       %{name} = %{version}-%{release}
Requires(preun): %{name}
Requires:       openssh-clients
Recommends:     openssh-server
Recommends:     rsync
Suggests:       apptainer
Suggests:       bubblewrap
Suggests:       python3-xrootd

%description bridge
The drop-ins for a bridge host.

%package ce
Summary:        Routes the jobs of an HTCondor-CE
Requires:       %{name} = %{version}-%{release}
Requires:       htcondor-ce

%description ce
The drop-ins for an HTCondor-CE.

%package execute
Summary:        Gives the jobs of an execute host scp:// and sftp://
Requires:       %{name} = %{version}-%{release}
Requires:       openssh-clients

%description execute
The drop-in for an execute host's file transfer plugin.

%package gpu
Summary:        Describes the NVIDIA GPUs of an execute host
Requires:       %{name} = %{version}-%{release}

%description gpu
The drop-in for an execute host with NVIDIA GPUs.

%package access-point
Summary:        Matches GPU jobs, and records where jobs ran
Requires:       %{name} = %{version}-%{release}

%description access-point
The drop-ins for a schedd.

%package central-manager
Summary:        Admits connected nodes, and can revoke them
Requires:       %{name} = %{version}-%{release}

%description central-manager
The drop-in for the collector of a pool that connected nodes join.

%package xrootd
Summary:        Runs a regional xrootd redirector
Requires:       %{name} = %{version}-%{release}
Requires:       xrootd-client
Requires:       xrootd-server

%description xrootd
The drop-in for the host of a regional redirector.

%install
site=%{buildroot}%{python3_sitelib}
%{python3} -m pip install --no-index --no-deps --no-compile --target "$site" %{SOURCE0}
install -D -m 755 "$site/bin/condor-hooks" %{buildroot}%{_bindir}/condor-hooks
install -D -m 644 -t %{buildroot}%{_datadir}/licenses/%{name} "$(find "$site"/*.dist-info -name LICENSE)"
rm -r "$site/bin"
# They tell of the build's folders, and without the first pip leaves the package to rpm.
rm -f "$site"/*.dist-info/RECORD "$site"/*.dist-info/direct_url.json

roles() {
    PYTHONPATH=$site %{python3} -B %{buildroot}%{_bindir}/condor-hooks install --root %{buildroot} --prefix %{_prefix} "$@"
}
roles --config-dir %{config_dir} bridge execute gpu access-point central-manager xrootd
roles --config-dir %{ce_config_dir} ce

# rpm goes on with the other packages when one refuses, so the package with the bridge's code must refuse too.
%preun
[ "$1" != 0 ] || %{_bindir}/condor-hooks uninstall --dry-run --config-dir %{config_dir} bridge >/dev/null

%preun bridge
[ "$1" != 0 ] || %{_bindir}/condor-hooks uninstall --dry-run --config-dir %{config_dir} bridge >/dev/null

%files
%license %{_datadir}/licenses/%{name}
%{_bindir}/condor-hooks
%{_prefix}/libexec/condor-hooks
%{_prefix}/share/condor-hooks
%{python3_sitelib}/condor_hooks
%{python3_sitelib}/condor_hooks-%{version}.dist-info

%files bridge
%config(noreplace) %{config_dir}/50-condor-hooks-accounting.conf
%config(noreplace) %{config_dir}/50-condor-hooks-upgrade.conf
%config(noreplace) %{config_dir}/*-condor-hooks-bridge.conf

%files ce
%config(noreplace) %{ce_config_dir}/*.conf

%files execute
%config(noreplace) %{config_dir}/50-condor-hooks-scp.conf
%config(noreplace) %{config_dir}/90-condor-hooks-execute.conf

%files gpu
%config(noreplace) %{config_dir}/*-condor-hooks-gpu.conf

%files access-point
%config(noreplace) %{config_dir}/50-condor-hooks-gpu-jobs.conf
%config(noreplace) %{config_dir}/50-condor-hooks-report.conf

%files central-manager
%config(noreplace) %{config_dir}/50-condor-hooks-collector.conf

%files xrootd
%config(noreplace) %{config_dir}/50-condor-hooks-upgrade.conf
%config(noreplace) %{config_dir}/*-condor-hooks-xrootd.conf
